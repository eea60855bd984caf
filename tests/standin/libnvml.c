/* Enough of NVML for cuda-python to read two simulated GPUs. Readings tell which GPU it is. */
#include <nvml.h>
#include <stdint.h>
#include <stdio.h>

#define NUMBER(device) ((unsigned)(uintptr_t)(device) - 0xa0)

nvmlReturn_t nvmlInit_v2(void) { return NVML_SUCCESS; }
const char *nvmlErrorString(nvmlReturn_t error) { return "simulated error"; }

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device)
{
    unsigned byte;
    if (sscanf(uuid, "GPU-%2x", &byte) != 1)
        return NVML_ERROR_NOT_FOUND;
    *device = (nvmlDevice_t)(uintptr_t)byte;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates)
{
    *rates = (nvmlUtilization_t){.gpu = 90 + NUMBER(device), .memory = 40};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory)
{
    memory->total = 1ull << 35;
    memory->used = 1ull << 33;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned *milliwatts)
{
    *milliwatts = 300500;
    return NUMBER(device) ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t device, nvmlTemperature_t *reading)
{
    reading->temperature = 70;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device,
                                                    unsigned long long *reasons)
{
    *reasons = nvmlClocksEventReasonSwPowerCap;
    return NVML_SUCCESS;
}
