/* Enough of NVML for cuda-python to read two simulated GPUs. Readings tell which GPU it is. */
#include <nvml.h>
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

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

/* A GPU is too hot while there is a file of this name in the current folder. */
static int is_hot(void) { return !access("overheated", F_OK); }

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned *mhz)
{
    *mhz = is_hot() ? 1000 : 1800;
    return type == NVML_CLOCK_SM ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetMaxClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned *mhz)
{
    *mhz = 2000;
    return type == NVML_CLOCK_SM ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device,
                                                    unsigned long long *reasons)
{
    *reasons = is_hot() ? nvmlClocksEventReasonSwThermalSlowdown : nvmlClocksEventReasonSwPowerCap;
    return NVML_SUCCESS;
}
