/* Enough of libcuda for cuda-python to list two simulated GPUs and launch on them. */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "standin.h"

static int initialised, visible[2] = {0, 1}, count = 2;

CUresult cuInit(unsigned flags)
{
    const char *chosen = getenv("CUDA_VISIBLE_DEVICES");
    if (chosen)
        count = sscanf(chosen, "%d,%d", &visible[0], &visible[1]);
    standin_init();
    initialised = 1;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *found)
{
    *found = count;
    return initialised ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device)
{
    if (device >= count)
        return CUDA_ERROR_INVALID_DEVICE;
    memset(uuid, 0xa0 + visible[device], sizeof *uuid);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device)
{
    snprintf(name, size, "Simulated GPU %d", visible[device]);
    return CUDA_SUCCESS;
}

/* Each attribute is its own number. */
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    *value = attribute;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    if (getenv("STANDIN_NO_CONTEXT"))
        abort();
    *context = (CUcontext)visible;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
    *function = (CUfunction)strdup(name);
    return strstr((const char *)module, name) ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared, CUstream stream,
                        void **arguments, void **extra)
{
    standin_driver_launch((const char *)function, 7, *(int64_t *)arguments[0]);
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version)
{
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    *device = ordinal;
    return CUDA_SUCCESS;
}
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device)
{
    *bytes = 1ull << 35;
    return CUDA_SUCCESS;
}
CUresult cuCtxSetCurrent(CUcontext context) { return CUDA_SUCCESS; }
CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    *module = (CUmodule)strdup(image);
    return CUDA_SUCCESS;
}
CUresult cuStreamSynchronize(CUstream stream)
{
    standin_wait();
    return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status)
{
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    char versioned[128];
    snprintf(versioned, sizeof versioned, "%s_v2", name);
    *function = dlsym(self, name) ? dlsym(self, name) : dlsym(self, versioned);
    return CUDA_SUCCESS;
}
