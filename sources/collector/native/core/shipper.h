/* Start, stop, fork, and the round in which the shipper collects and sends. */
#pragma once
#include "state.h"

/* Returns whether this call started it. `gpu` must be the same in every call. */
bool shipper_start(const char *socket_path, const struct gpu_tracer *gpu);
void stop_at_exit(void);
