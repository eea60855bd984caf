/* The simulated libcudart: devices, errors, launches, streams, events and graphs. */
#include "runtime.h"

#include <search.h>

#define NONE UINT32_MAX /* for the stream or the event of a synchronisation */
#define SYNC(type) CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_##type

/* ---- Errors ---- */

static _Thread_local cudaError_t last_error;

cudaError_t sim_fail(struct call *call, cudaError_t error)
{
    return call->result = last_error = error;
}

cudaError_t cudaGetLastError(void)
{
    RUNTIME_CALL(cudaGetLastError_v3020);
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

cudaError_t cudaPeekAtLastError(void)
{
    RUNTIME_CALL(cudaPeekAtLastError_v3020);
    return last_error;
}

const char *cudaGetErrorString(cudaError_t error)
{
    return error == cudaErrorMemoryAllocation ? "out of memory" : "simulated CUDA error";
}

const char *cudaGetErrorName(cudaError_t error) { return "cudaErrorSimulated"; }

/* ---- Devices ---- */

cudaError_t cudaDriverGetVersion(int *version) { return (cudaError_t)cuDriverGetVersion(version); }
cudaError_t cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status)
{
    return (cudaError_t)cuGetProcAddress(name, function, (int)version, flags, (void *)status);
}

cudaError_t cudaGetDeviceCount(int *count)
{
    RUNTIME_CALL(cudaGetDeviceCount_v3020);
    return (*count = sim_device_count()) ? call.result : sim_fail(&call, cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int *device)
{
    RUNTIME_CALL(cudaGetDevice_v3020);
    *device = sim_current_device;
    return call.result;
}

cudaError_t cudaSetDevice(int device)
{
    RUNTIME_CALL(cudaSetDevice_v3020);
    if (device < 0 || device >= sim_device_count())
        return sim_fail(&call, cudaErrorInvalidDevice);
    sim_has_context[sim_current_device = device] = true;
    return call.result;
}

static int attribute(int which, int device)
{
    int value = 0;
    cuDeviceGetAttribute(&value, which, device);
    return value;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device)
{
    RUNTIME_CALL(cudaDeviceGetAttribute_v5000);
    *value = attribute(which, device);
    return call.result;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device)
{
#define OF(name) attribute(cudaDevAttr##name, device)
    *properties = (struct cudaDeviceProp){
        .totalGlobalMem = DEVICE_BYTES,
        .major = OF(ComputeCapabilityMajor),
        .minor = OF(ComputeCapabilityMinor),
        .multiProcessorCount = OF(MultiProcessorCount),
        .warpSize = OF(WarpSize),
        .maxThreadsPerBlock = OF(MaxThreadsPerBlock),
        .maxThreadsPerMultiProcessor = OF(MaxThreadsPerMultiProcessor),
        .maxBlocksPerMultiProcessor = OF(MaxBlocksPerMultiprocessor),
        .maxThreadsDim = {OF(MaxBlockDimX), OF(MaxBlockDimY), OF(MaxBlockDimZ)},
        .maxGridSize = {OF(MaxGridDimX), OF(MaxGridDimY), OF(MaxGridDimZ)},
        .sharedMemPerBlock = OF(MaxSharedMemoryPerBlock),
        .sharedMemPerBlockOptin = OF(MaxSharedMemoryPerBlockOptin),
        .sharedMemPerMultiprocessor = OF(MaxSharedMemoryPerMultiprocessor),
        .regsPerBlock = OF(MaxRegistersPerBlock),
        .regsPerMultiprocessor = OF(MaxRegistersPerMultiprocessor),
        .l2CacheSize = OF(L2CacheSize),
        .memoryBusWidth = OF(GlobalMemoryBusWidth),
        .unifiedAddressing = OF(UnifiedAddressing),
        .pciBusID = OF(PciBusId),
    };
    cuDeviceGetName(properties->name, sizeof properties->name, device);
    return (cudaError_t)cuDeviceGetUuid(&properties->uuid, device);
}

cudaError_t cudaDeviceGetPCIBusId(char *id, int size, int device)
{
    snprintf(id, (size_t)size, "0000:%02x:00.0", attribute(cudaDevAttrPciBusId, device));
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer)
{
    *can = false;
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void)
{
    RUNTIME_CALL(cudaDeviceSynchronize_v3020);
    sim_wait_for_device(sim_current_device);
    sim_emit_sync(&call, SYNC(CONTEXT_SYNCHRONIZE), sim_current_device, NONE, NONE);
    return call.result;
}

/* ---- Launches. A kernel's handle is the address of the stub that nvcc made for it. ---- */

struct function {
    const void *stub;
    const char *name;
};

static void *functions;

static int compare_stubs(const void *first, const void *second)
{
    const struct function *a = first, *b = second;
    return (a->stub > b->stub) - (a->stub < b->stub);
}

void **__cudaRegisterFatBinary(void *binary) { return &functions; }
void __cudaRegisterFatBinaryEnd(void **binary) {}
void __cudaUnregisterFatBinary(void **binary) {}
void __cudaRegisterVar(void) {}
char __cudaInitModule(void **binary) { return true; }

void __cudaRegisterFunction(void **binary, const char *stub, char *device_function,
                            const char *name)
{
    struct function *function = malloc(sizeof *function);
    *function = (struct function){stub, name};
    pthread_mutex_lock(&sim_lock);
    tsearch(function, &functions, compare_stubs);
    pthread_mutex_unlock(&sim_lock);
}

/* From `<<<...>>>` to its stub. The kernel's arguments may hold launches of their own. */
static _Thread_local cudaLaunchConfig_t configurations[8];
static _Thread_local int configuration_count;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream)
{
    configurations[configuration_count++] = (cudaLaunchConfig_t){grid, block, shared_bytes, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes,
                                       cudaStream_t *stream)
{
    const cudaLaunchConfig_t *config = &configurations[--configuration_count];
    *grid = config->gridDim;
    *block = config->blockDim;
    *shared_bytes = config->dynamicSmemBytes;
    *stream = config->stream;
    return cudaSuccess;
}

static cudaError_t launch(struct call *call, const cudaLaunchConfig_t *given, const void *stub,
                          void **arguments)
{
    struct function **found = tfind(&(struct function){stub}, &functions, compare_stubs);
    if (!found)
        return sim_fail(call, cudaErrorInvalidDeviceFunction);
    dim3 grid = given->gridDim, block = given->blockDim;
    CUlaunchConfig config = {
        grid.x, grid.y, grid.z, block.x, block.y, block.z, given->dynamicSmemBytes, given->stream};
    return (cudaError_t)sim_launch_kernel(call, &config, (*found)->name, arguments);
}

cudaError_t cudaLaunchKernel(const void *stub, dim3 grid, dim3 block, void **arguments,
                             size_t shared_bytes, cudaStream_t stream)
{
    CALL(RUNTIME(cudaLaunchKernel_v7000), DRIVER(cuLaunchKernel));
    return launch(&call, &(cudaLaunchConfig_t){grid, block, shared_bytes, stream}, stub, arguments);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *stub,
                                void **arguments)
{
    CALL(RUNTIME(cudaLaunchKernelExC_v11060), DRIVER(cuLaunchKernelEx));
    return launch(&call, config, stub, arguments);
}

/* What the stubs of CUDA 13 call. */
cudaError_t __cudaGetKernel(cudaKernel_t *kernel, const void *stub)
{
    *kernel = (cudaKernel_t)stub;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void **arguments,
                               size_t shared_bytes, cudaStream_t stream)
{
    return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaFuncSetAttribute(const void *stub, enum cudaFuncAttribute which, int value)
{
    RUNTIME_CALL(cudaFuncSetAttribute_v9000);
    return call.result;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *stub)
{
    RUNTIME_CALL(cudaFuncGetAttributes_v3020);
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024,
        .numRegs = 40,
        .ptxVersion = 80,
        .binaryVersion = 80,
        .maxDynamicSharedSizeBytes = 49152,
    };
    return call.result;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *stub,
                                                                   int threads, size_t shared_bytes,
                                                                   unsigned flags)
{
    RUNTIME_CALL(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags_v7000);
    *blocks = 2;
    return call.result;
}

/* ---- Streams. None waits for the default stream, as with cudaStreamNonBlocking. ---- */

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority)
{
    RUNTIME_CALL(cudaStreamCreateWithPriority_v5050);
    *stream = sim_new_stream(priority);
    return call.result;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags)
{
    RUNTIME_CALL(cudaStreamCreateWithFlags_v5000);
    *stream = sim_new_stream(0);
    return call.result;
}

/* Its work goes on, so it stays. */
cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    RUNTIME_CALL(cudaStreamDestroy_v5050);
    return call.result;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority)
{
    RUNTIME_CALL(cudaStreamGetPriority_v5050);
    *priority = sim_stream(stream)->priority;
    return call.result;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest)
{
    RUNTIME_CALL(cudaDeviceGetStreamPriorityRange_v5050);
    *least = 0;
    *greatest = -5;
    return call.result;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle)
{
    RUNTIME_CALL(cudaStreamSynchronize_v3020);
    CUstream stream = sim_stream(handle);
    if (stream->capture) {
        stream->capture->is_invalidated = true;
        return sim_fail(&call, cudaErrorStreamCaptureUnsupported);
    }
    sim_wait_for_stream(stream);
    sim_emit_sync(&call, SYNC(STREAM_SYNCHRONIZE), stream->device, stream->id, NONE);
    return call.result;
}

cudaError_t cudaStreamQuery(cudaStream_t handle)
{
    RUNTIME_CALL(cudaStreamQuery_v3020);
    CUstream stream = sim_stream(handle);
    call.result = sim_is_idle(stream) ? cudaSuccess : cudaErrorNotReady;
    sim_emit_sync(&call, SYNC(STREAM_SYNCHRONIZE), stream->device, stream->id, NONE);
    return call.result;
}

/* ---- Events ---- */

struct CUevent_st {
    uint32_t id;
    int device;
    struct moment *moment;
    uint32_t capture_id; /* if it was last recorded in one */
};

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{
    static uint32_t last_id;
    RUNTIME_CALL(cudaEventCreateWithFlags_v3020);
    *event = malloc(sizeof **event);
    **event = (struct CUevent_st){++last_id, sim_current_device};
    return call.result;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    RUNTIME_CALL(cudaEventDestroy_v3020);
    sim_release(event->moment);
    free(event);
    return cudaSuccess;
}

static cudaError_t record(struct call *call, cudaEvent_t event, CUstream stream)
{
    event->capture_id = stream->capture ? stream->capture->id : 0;
    if (event->capture_id || call->result)
        return call->result;
    sim_release(event->moment);
    event->moment = malloc(sizeof *event->moment);
    *event->moment = (struct moment){.users = 2};
    sim_emit_event(call, stream, event->id);
    sim_submit(call, stream, (struct work){RECORD, .moment = event->moment});
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    RUNTIME_CALL(cudaEventRecord_v3020);
    return record(&call, event, sim_stream(stream));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags)
{
    RUNTIME_CALL(cudaEventRecordWithFlags_v11010);
    return record(&call, event, sim_stream(stream));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned flags)
{
    RUNTIME_CALL(cudaStreamWaitEvent_v3020);
    CUstream stream = sim_stream(handle);
    for (CUstream other = sim_streams; event->capture_id && other; other = other->next)
        if (other->capture && other->capture->id == event->capture_id)
            stream->capture = other->capture;
    if (stream->capture)
        return call.result;
    if (event->moment) {
        event->moment->users++;
        sim_submit(&call, stream, (struct work){WAIT, .moment = event->moment});
    }
    sim_emit_sync(&call, SYNC(STREAM_WAIT_EVENT), stream->device, stream->id, event->id);
    return call.result;
}

cudaError_t cudaEventQuery(cudaEvent_t event)
{
    RUNTIME_CALL(cudaEventQuery_v3020);
    call.result = sim_has_passed(event->moment) ? cudaSuccess : cudaErrorNotReady;
    sim_emit_sync(&call, SYNC(EVENT_SYNCHRONIZE), event->device, NONE, event->id);
    return call.result;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
    RUNTIME_CALL(cudaEventSynchronize_v3020);
    sim_wait_for_moment(event->moment);
    sim_emit_sync(&call, SYNC(EVENT_SYNCHRONIZE), event->device, NONE, event->id);
    return call.result;
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end)
{
    RUNTIME_CALL(cudaEventElapsedTime_v12080);
    if (!start->moment || !end->moment)
        return sim_fail(&call, cudaErrorInvalidResourceHandle);
    if (!sim_has_passed(start->moment) || !sim_has_passed(end->moment))
        return call.result = cudaErrorNotReady;
    *ms = (float)(end->moment->at_ns - start->moment->at_ns) / 1e6f;
    return call.result;
}

/* ---- Graphs ---- */

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, enum cudaStreamCaptureMode mode)
{
    CALL(RUNTIME(cudaStreamBeginCapture_v10000), DRIVER(cuStreamBeginCapture_v2));
    if (!handle || handle == cudaStreamLegacy)
        return sim_fail(&call, cudaErrorStreamCaptureUnsupported);
    if (sim_stream(handle)->capture)
        return sim_fail(&call, cudaErrorIllegalState);
    sim_begin_capture(sim_stream(handle));
    return call.result;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph)
{
    CALL(RUNTIME(cudaStreamEndCapture_v10000), DRIVER(cuStreamEndCapture));
    if (!(*graph = sim_end_capture(sim_stream(stream))))
        return sim_fail(&call, cudaErrorIllegalState);
    if (!(*graph)->is_invalidated)
        return call.result;
    sim_destroy_graph(*graph);
    *graph = NULL;
    return sim_fail(&call, cudaErrorStreamCaptureInvalidated);
}

static enum cudaStreamCaptureStatus status_of(CUgraph capture)
{
    return !capture                  ? cudaStreamCaptureStatusNone
           : capture->is_invalidated ? cudaStreamCaptureStatusInvalidated
                                     : cudaStreamCaptureStatusActive;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status)
{
    RUNTIME_CALL(cudaStreamIsCapturing_v10000);
    *status = status_of(sim_stream(stream)->capture);
    return call.result;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *dependency_count)
{
    RUNTIME_CALL(cudaStreamGetCaptureInfo_v12030);
    CUgraph capture = sim_stream(stream)->capture;
    *status = status_of(capture);
    if (!capture)
        return call.result;
    if (id)
        *id = capture->id;
    if (graph)
        *graph = capture;
    if (dependencies)
        *dependencies = &capture->last;
    if (dependency_count)
        *dependency_count = capture->last != NULL;
    return call.result;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode)
{
    static _Thread_local enum cudaStreamCaptureMode current;
    RUNTIME_CALL(cudaThreadExchangeStreamCaptureMode_v10010);
    enum cudaStreamCaptureMode before = current;
    current = *mode;
    *mode = before;
    return call.result;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count)
{
    RUNTIME_CALL(cudaGraphGetNodes_v10000);
    size_t at = 0;
    for (CUgraphNode node = graph->first; nodes && node && at < *count; node = node->next)
        nodes[at++] = node;
    *count = nodes ? at : graph->count;
    return call.result;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long flags)
{
    RUNTIME_CALL(cudaGraphInstantiateWithFlags_v11040);
    *executable = sim_instantiate(graph);
    return call.result;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream)
{
    CALL(RUNTIME(cudaGraphLaunch_v10000), DRIVER(cuGraphLaunch));
    sim_launch_graph(&call, executable, sim_stream(stream));
    return call.result;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph)
{
    RUNTIME_CALL(cudaGraphDestroy_v10000);
    sim_destroy_graph(graph);
    return call.result;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable)
{
    RUNTIME_CALL(cudaGraphExecDestroy_v10000);
    sim_destroy_executable(executable);
    return call.result;
}
