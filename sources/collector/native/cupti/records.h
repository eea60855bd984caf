/* Reads CUPTI's records. Their sizes grow from release to release, so CUPTI does the stepping;
 * none of the offsets used here moves between 12.1 and 13.5. */
#pragma once
#include "../core/queue.h"

extern _Atomic int64_t gpu_clock_offset_ns;
extern _Atomic bool gpu_has_worked, flush_is_forced;
#define ERA_BITS 0xff00000000000000u
extern _Atomic uint64_t id_era;
extern _Atomic int64_t id_era_began_ns;
void records_decode(uint8_t *buffer, size_t valid, uint32_t number, int64_t requested_ns,
                    struct queue *into);
void records_want_calls(bool wanted);
void records_mute_noise(bool muted);
void records_mute_queries(bool muted);
