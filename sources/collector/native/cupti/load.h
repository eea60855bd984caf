/* Finds libcupti and the driver, without linking either. */
#pragma once
#include "../core/facts.h"
#include "api.h"

extern struct cupti cupti;

/* On failure these say why, in the "gpu" fact. */
bool cupti_load(void);
bool cuda_runs(void);
void cuda_check_for_driver(void);
void cuda_describe_devices(void);
#define gpu_status(...) facts_print("gpu", __VA_ARGS__)
