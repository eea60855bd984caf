/* A stand-in for libcupti and the driver behind it. All GPU data that it makes is simulated. */
#ifndef STANDIN_H
#define STANDIN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* As cuInit does, load the library in CUDA_INJECTION64_PATH. */
void standin_init(void);

/* Each of these is one CUDA call, and returns its correlation id. */
uint32_t standin_launch(const char *kernel, uint32_t stream, int64_t duration_ns);
uint32_t standin_driver_launch(const char *kernel, uint32_t stream, int64_t duration_ns);
uint32_t standin_memcpy(uint64_t bytes, uint32_t stream, int64_t duration_ns, int peer_device);
uint32_t standin_memset(uint64_t bytes, uint32_t stream, int64_t duration_ns);
uint32_t standin_graph_launch(const char *kernel, uint32_t nodes, uint32_t stream);
uint32_t standin_event_record(uint32_t event, uint32_t stream);
uint32_t standin_sync(int type, uint32_t event, uint32_t stream);
uint32_t standin_call(int is_runtime, uint32_t cbid);
void standin_overhead(void);
/* Wait until the simulated GPU is idle. */
void standin_wait(void);

/* Knobs and counters, by name. See `struct knobs`. */
void standin_set(const char *knob, int64_t value);
int64_t standin_get(const char *knob);
/* Copies of the delivered buffers, kept while the knob "keep" is set. */
size_t standin_kept(uint8_t **bytes);

/* Start tracing as Kineto does: with its own buffers, and without subscribing. */
void standin_rival_start(void);
/* Returns how many kernel records the rival got. */
int64_t standin_rival_stop(void);

#ifdef __cplusplus
}
#endif
#endif
