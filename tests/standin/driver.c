/* The simulated libcuda: the calls that PyTorch, Triton, cuda-python and kinestream make. */
#include "records.h"

#include <dlfcn.h>

#define DRIVER_CALL(name) CALL(0, DRIVER(name))

/* ---- Devices: eight of something like an A100 ---- */

/* Fills in each one's own number, and returns how many there are. */
static int visible_devices(int numbers[DEVICES])
{
    char *chosen = getenv("CUDA_VISIBLE_DEVICES"), *end;
    int count = 0;
    for (; !chosen && count < DEVICES; count++)
        numbers[count] = count;
    for (; chosen && count < DEVICES; chosen = end + (*end == ',')) {
        long number = strtol(chosen, &end, 10);
        if (end == chosen || number < 0 || number >= DEVICES)
            break;
        numbers[count++] = (int)number;
    }
    return count;
}

int sim_device_count(void) { return visible_devices((int[DEVICES]){0}); }

static int own_number(CUdevice device)
{
    int numbers[DEVICES];
    return device >= 0 && device < visible_devices(numbers) ? numbers[device] : -1;
}

CUresult cuInit(unsigned flags)
{
    standin_init();
    if (sim_initialised_by != getpid())
        return CUDA_ERROR_NOT_INITIALIZED;
    return sim_device_count() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *version)
{
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count)
{
    *count = sim_device_count();
    return sim_initialised_by == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    *device = ordinal;
    return own_number(ordinal) < 0 ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device)
{
    memset(uuid, 0xa0 + own_number(device), sizeof *uuid);
    return own_number(device) < 0 ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device)
{
    snprintf(name, (size_t)size, "Simulated GPU %d", own_number(device));
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device)
{
    *bytes = DEVICE_BYTES;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
#define IS(name) [CU_DEVICE_ATTRIBUTE_##name] =
    static const int values[CU_DEVICE_ATTRIBUTE_MAX] = {
        IS(COMPUTE_CAPABILITY_MAJOR) 8,
        IS(MULTIPROCESSOR_COUNT) 108,
        IS(WARP_SIZE) 32,
        IS(MAX_THREADS_PER_BLOCK) 1024,
        IS(MAX_THREADS_PER_MULTIPROCESSOR) 2048,
        IS(MAX_BLOCKS_PER_MULTIPROCESSOR) 32,
        IS(MAX_BLOCK_DIM_X) 1024,
        IS(MAX_BLOCK_DIM_Y) 1024,
        IS(MAX_BLOCK_DIM_Z) 64,
        IS(MAX_GRID_DIM_X) INT32_MAX,
        IS(MAX_GRID_DIM_Y) 65535,
        IS(MAX_GRID_DIM_Z) 65535,
        IS(MAX_SHARED_MEMORY_PER_BLOCK) 49152,
        IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) 166912,
        IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR) 167936,
        IS(MAX_REGISTERS_PER_BLOCK) 65536,
        IS(MAX_REGISTERS_PER_MULTIPROCESSOR) 65536,
        IS(TOTAL_CONSTANT_MEMORY) 65536,
        IS(L2_CACHE_SIZE) 40 << 20,
        IS(CLOCK_RATE) 1000000, /* in kHz, so that a cycle is a nanosecond */
        IS(MEMORY_CLOCK_RATE) 1215000,
        IS(GLOBAL_MEMORY_BUS_WIDTH) 5120,
        IS(UNIFIED_ADDRESSING) 1,
    };
    if (attribute >= CU_DEVICE_ATTRIBUTE_MAX)
        return CUDA_ERROR_INVALID_VALUE;
    *value = attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID ? own_number(device) : values[attribute];
    return CUDA_SUCCESS;
}

/* ---- Contexts. Each device has its primary one, whose handle is the address of its flag. ---- */

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    DRIVER_CALL(cuDevicePrimaryCtxRetain);
    if (getenv("STANDIN_NO_CONTEXT"))
        abort();
    sim_has_context[device] = true;
    *context = (CUcontext)&sim_has_context[device];
    return call.result;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active)
{
    DRIVER_CALL(cuDevicePrimaryCtxGetState);
    *flags = 0;
    *is_active = sim_has_context[device];
    return call.result;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    DRIVER_CALL(cuCtxGetCurrent);
    bool *flag = &sim_has_context[sim_current_device];
    *context = *flag ? (CUcontext)flag : NULL;
    return call.result;
}

CUresult cuCtxSetCurrent(CUcontext context)
{
    sim_current_device = context ? (int)((bool *)context - sim_has_context) : 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device)
{
    *device = sim_current_device;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetLimit(size_t *value, CUlimit limit)
{
    *value = 1 << 20;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return CUDA_SUCCESS; }

CUresult cuStreamSynchronize(CUstream handle)
{
    DRIVER_CALL(cuStreamSynchronize);
    CUstream stream = sim_stream(handle);
    sim_wait_for_stream(stream);
    sim_emit_sync(&call, CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_STREAM_SYNCHRONIZE, stream->device,
                  stream->id, UINT32_MAX);
    return call.result;
}

/* ---- Modules and launches. A module is its PTX, if it has any, and a function its name. ---- */

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    *module = (CUmodule)strdup(strncmp(image, ".version", 8) ? "" : image);
    return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule *module, const char *path) { return cuModuleLoadData(module, ""); }

CUresult cuModuleUnload(CUmodule module)
{
    free(module);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
    DRIVER_CALL(cuModuleGetFunction);
    const char *ptx = (const char *)module;
    *function = (CUfunction)sim_lasting_name(name);
    return call.result = *ptx && !strstr(ptx, name) ? CUDA_ERROR_NOT_FOUND : CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function)
{
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
             : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 40
                                                                  : 0;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value)
{
    return CUDA_SUCCESS;
}

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }

/* Only for the device's address of a pointer, which is the host's too. */
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer)
{
    DRIVER_CALL(cuPointerGetAttribute);
    if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
        return call.result = CUDA_ERROR_NOT_SUPPORTED;
    *(CUdeviceptr *)value = pointer;
    return call.result;
}

/* The arguments of PyTorch's vectorized_elementwise_kernel: a count, a functor, and the pointers
 * of its result and its operands. */
static void compute_elementwise(struct work *kernel, void **arguments)
{
    static const char fill[] = "FillFunctorI";
    const char *type = strstr(kernel->name, fill);
    size_t count = (size_t)*(int *)arguments[0];
    void **pointers = arguments[2];
    if (type) {
        char mangled = type[sizeof fill - 1];
        kernel->pattern_bytes = strchr("lmd", mangled)   ? 8
                                : strchr("ijf", mangled) ? 4
                                : strchr("abh", mangled) ? 1
                                                         : 2;
        memcpy(&kernel->pattern, arguments[1], kernel->pattern_bytes);
        kernel->bytes = count * kernel->pattern_bytes;
        kernel->to = pointers[0];
    } else if (strstr(kernel->name, "13BinaryFunctorIiii") && strstr(kernel->name, "MulFunctor")) {
        kernel->bytes = count * sizeof(int32_t); /* the stages of a pipeline vote this way */
        kernel->to = pointers[0];
        kernel->from = pointers[1];
        kernel->factors = pointers[2];
    }
}

/* A few kernels do what jobs rely on. Every other only takes its time. */
static void give_meaning(struct work *kernel, void **arguments)
{
    if (strstr(kernel->name, "spin_")) /* the demo's, and torch.cuda._sleep */
        kernel->duration_ns = *(int64_t *)arguments[0];
    else if (strstr(kernel->name, "vectorized_elementwise_kernel"))
        compute_elementwise(kernel, arguments);
}

CUresult sim_launch_kernel(struct call *call, const CUlaunchConfig *config, const char *name,
                           void **arguments)
{
    struct work kernel = {
        KERNEL,
        KERNEL_NS,
        .name = name,
        .grid = {config->gridDimX, config->gridDimY, config->gridDimZ},
        .block = {config->blockDimX, config->blockDimY, config->blockDimZ},
        .shared_bytes = config->sharedMemBytes,
    };
    give_meaning(&kernel, arguments);
    sim_launch(call, sim_stream(config->hStream), kernel);
    return call->result;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **arguments, void **extra)
{
    DRIVER_CALL(cuLaunchKernel);
    CUlaunchConfig config = {grid_x,  grid_y,  grid_z,       block_x,
                             block_y, block_z, shared_bytes, stream};
    return sim_launch_kernel(&call, &config, (const char *)function, arguments);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                          void **extra)
{
    DRIVER_CALL(cuLaunchKernelEx);
    return sim_launch_kernel(&call, config, (const char *)function, arguments);
}

/* ---- Errors and entry points ---- */

CUresult cuGetErrorString(CUresult error, const char **text)
{
    *text = "simulated driver error";
    return CUDA_SUCCESS;
}

CUresult cuLogsRegisterCallback(CUlogsCallback callback, void *data, CUlogsCallbackHandle *handle)
{
    return CUDA_SUCCESS;
}

CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle handle) { return CUDA_SUCCESS; }

static CUresult not_simulated(void)
{
    fprintf(stderr, "simulated GPU: a driver call that was looked up by name is not simulated\n");
    return CUDA_ERROR_NOT_SUPPORTED;
}

/* PyTorch insists that every call it knows is found. */
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status)
{
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    char versioned[128];
    snprintf(versioned, sizeof versioned, "%s_v2", name);
    if (!(*function = dlsym(self, versioned)) && !(*function = dlsym(self, name)))
        *function = not_simulated;
    if (status)
        *status = CU_GET_PROC_ADDRESS_SUCCESS;
    return CUDA_SUCCESS;
}
