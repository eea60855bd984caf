/* What the parts of the simulated libcudart share. */
#pragma once
#include "records.h"

#include <cuda_runtime_api.h>

#define RUNTIME_CALL(name) CALL(RUNTIME(name), 0)

/* Makes this the call's result and the thread's last error, and returns it. */
cudaError_t sim_fail(struct call *call, cudaError_t error);
