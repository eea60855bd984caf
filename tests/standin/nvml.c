/* Simulated NVML. Readings tell which GPU it is. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include "gpu.h"

#include <nvml.h>

#define NUMBER(device) ((unsigned)(uintptr_t)(device) - 0xa0)

nvmlReturn_t nvmlInitWithFlags(unsigned flags) { return NVML_SUCCESS; }
nvmlReturn_t nvmlInit_v2(void) { return NVML_SUCCESS; }
nvmlReturn_t nvmlInit(void) { return NVML_SUCCESS; }
nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }
const char *nvmlErrorString(nvmlReturn_t error) { return "simulated error"; }

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device)
{
    unsigned byte;
    if (sscanf(uuid, "GPU-%2x", &byte) != 1)
        return NVML_ERROR_NOT_FOUND;
    *device = (nvmlDevice_t)(uintptr_t)byte;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count)
{
    *count = DEVICES;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device)
{
    *device = (nvmlDevice_t)(uintptr_t)(0xa0 + index);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *id, nvmlDevice_t *device)
{
    unsigned bus;
    if (sscanf(id, "%*x:%x", &bus) != 1)
        return NVML_ERROR_NOT_FOUND;
    return nvmlDeviceGetHandleByIndex_v2(bus, device);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned size)
{
    unsigned two = 0x101 * (unsigned)(uintptr_t)device;
    snprintf(uuid, size, "GPU-%x%x-%x-%x-%x-%x%x%x", two, two, two, two, two, two, two, two);
    return NVML_SUCCESS;
}

/* The process that STANDIN_GPU_USER names uses GPU 1. */
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count,
                                                     nvmlProcessInfo_t *users)
{
    const char *pid = getenv("STANDIN_GPU_USER");
    *count = pid && NUMBER(device) == 1;
    if (*count && !users)
        return NVML_ERROR_INSUFFICIENT_SIZE;
    if (*count)
        *users = (nvmlProcessInfo_t){.pid = atoi(pid)};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates)
{
    *rates = (nvmlUtilization_t){.gpu = 90 + NUMBER(device), .memory = 40};
    return NVML_SUCCESS;
}

/* A driver up to CUDA 12.6 lacks the newer functions. This one lacks the memory's too. */
#ifdef OLD_DRIVER
#define nvmlDeviceGetMemoryInfo_v2 absent_memory
#define nvmlDeviceGetTemperatureV absent_temperature
#define nvmlDeviceGetCurrentClocksEventReasons nvmlDeviceGetCurrentClocksThrottleReasons

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor,
                                      unsigned *celsius)
{
    *celsius = 69;
    return NVML_SUCCESS;
}
#endif

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory)
{
    memory->total = DEVICE_BYTES;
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

/* PyTorch insists that these exist. */
#define UNSUPPORTED(name)                                                                          \
    nvmlReturn_t name##_unsupported(void) __asm__(#name);                                          \
    nvmlReturn_t name##_unsupported(void) { return NVML_ERROR_NOT_SUPPORTED; }
UNSUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType)
UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
UNSUPPORTED(nvmlDeviceGetGpuFabricInfoV)
UNSUPPORTED(nvmlSystemGetCudaDriverVersion_v2)

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t device, unsigned *count,
                                                  nvmlProcessInfo_v1_t *users)
{
    *count = 0;
    return NVML_SUCCESS;
}
