/* Taking CUPTI, keeping it in step with the settings, and giving it up. */
#pragma once
#include "../core/state.h"

extern const struct gpu_tracer cupti_tracer;

void cupti_attach(void);
void cupti_attach_if_cuda_runs(void);
