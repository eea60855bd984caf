/* The calls of standin.h, with which a test scripts the simulated GPU without a CUDA program. */
#include "records.h"

static CUstream numbered(uint32_t id) { return sim_stream_with_id((int)sim_knobs.device, id); }

static uint32_t submit(struct call *call, uint32_t stream, struct work work)
{
    sim_submit(call, numbered(stream), work);
    return call->id;
}

static struct work kernel(const char *name, int64_t duration_ns, uint64_t node)
{
    return (struct work){KERNEL,      duration_ns, node, sim_lasting_name(name),
                         {128, 2, 3}, {256, 4, 1}, 96};
}

uint32_t standin_launch(const char *name, uint32_t stream, int64_t duration_ns)
{
    CALL(RUNTIME(cudaLaunchKernel_v7000), DRIVER(cuLaunchKernel));
    return submit(&call, stream, kernel(name, duration_ns, 0));
}

uint32_t standin_driver_launch(const char *name, uint32_t stream, int64_t duration_ns)
{
    CALL(0, DRIVER(cuLaunchKernel));
    return submit(&call, stream, kernel(name, duration_ns, 0));
}

uint32_t standin_graph_launch(const char *name, uint32_t nodes, uint32_t stream)
{
    CALL(RUNTIME(cudaGraphLaunch_v10000), DRIVER(cuGraphLaunch));
    for (uint32_t node = 1; node <= nodes; node++)
        submit(&call, stream, kernel(name, 100, 9ULL << 32 | node));
    return call.id;
}

uint32_t standin_memcpy(uint64_t bytes, uint32_t stream, int64_t duration_ns, int peer_device)
{
    CALL(RUNTIME(cudaMemcpyAsync_v3020), 0);
    bool is_upload = peer_device < 0;
    struct work copy = {
        COPY,
        duration_ns,
        .bytes = bytes,
        .direction = is_upload ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD : CUPTI_ACTIVITY_MEMCPY_KIND_PTOP,
        .from_memory =
            is_upload ? CUPTI_ACTIVITY_MEMORY_KIND_PINNED : CUPTI_ACTIVITY_MEMORY_KIND_DEVICE,
        .to_memory = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE,
        .peer_device = peer_device,
    };
    return submit(&call, stream, copy);
}

uint32_t standin_memset(uint64_t bytes, uint32_t stream, int64_t duration_ns)
{
    CALL(RUNTIME(cudaMemsetAsync_v3020), 0);
    return submit(&call, stream, (struct work){FILL, duration_ns, .bytes = bytes, .pattern = 255});
}

void standin_begin_capture(uint32_t stream)
{
    CALL(RUNTIME(cudaStreamBeginCapture_v10000), DRIVER(cuStreamBeginCapture_v2));
    sim_begin_capture(numbered(stream));
}

static CUgraph end_capture(uint32_t stream)
{
    CALL(RUNTIME(cudaStreamEndCapture_v10000), DRIVER(cuStreamEndCapture));
    return sim_end_capture(numbered(stream));
}

/* As PyTorch does: it ends the capture, instantiates the graph and destroys the original. */
void *standin_end_capture(uint32_t stream)
{
    CUgraph graph = end_capture(stream);
    CALL(RUNTIME(cudaGraphInstantiateWithFlags_v11040), 0);
    CUgraphExec executable = sim_instantiate(graph);
    sim_destroy_graph(graph);
    return executable;
}

void standin_update_graph(void *executable)
{
    struct call call =
        sim_enter(RUNTIME(cudaGraphExecUpdate_v10020), DRIVER(cuGraphExecUpdate_v2), &executable);
    sim_leave(&call);
}

uint32_t standin_replay(void *executable, uint32_t stream)
{
    CALL(RUNTIME(cudaGraphLaunch_v10000), DRIVER(cuGraphLaunch));
    sim_launch_graph(&call, executable, numbered(stream));
    return call.id;
}

uint32_t standin_query_event(int is_ready)
{
    CALL(RUNTIME(cudaEventQuery_v3020), 0);
    call.result = is_ready ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
    sim_emit_sync(&call, CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_EVENT_SYNCHRONIZE,
                  (int)sim_knobs.device, 0, 0);
    return call.id;
}

uint32_t standin_event_record(uint32_t event, uint32_t stream)
{
    CALL(RUNTIME(cudaEventRecord_v3020), 0);
    sim_emit_event(&call, numbered(stream), event);
    return call.id;
}

uint32_t standin_sync(int type, uint32_t event, uint32_t stream)
{
    CALL(RUNTIME(cudaStreamSynchronize_v3020), 0);
    sim_emit_sync(&call, type, (int)sim_knobs.device, stream, event);
    return call.id;
}

uint32_t standin_call(int is_runtime, uint32_t cbid)
{
    CALL(is_runtime ? cbid : 0, is_runtime ? 0 : cbid);
    return call.id;
}

void standin_overhead(void)
{
    pthread_mutex_lock(&sim_lock);
    Overhead overhead = {
        .kind = CUPTI_ACTIVITY_KIND_OVERHEAD,
        .overheadKind = CUPTI_ACTIVITY_OVERHEAD_CUPTI_INSTRUMENTATION,
        .objectKind = CUPTI_ACTIVITY_OBJECT_THREAD,
        .objectId.pt = {(uint32_t)getpid(), sim_thread_id()},
        .start = (uint64_t)sim_now_ns(),
        .end = (uint64_t)sim_now_ns() + 10,
    };
#if CUPTI_API_VERSION >= 26
    if (sim_knobs.enabled >> overhead.kind & 1)
        overhead.overheadData = malloc(16); /* the client must free it */
#endif
    sim_emit(&overhead);
    pthread_mutex_unlock(&sim_lock);
}

#define RIVAL_BYTES (1 << 16)
static int64_t rival_kernels;

static void rival_request(uint8_t **buffer, size_t *size, size_t *max_records)
{
    *buffer = malloc(*size = RIVAL_BYTES);
    *max_records = 0;
}

static void rival_complete(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size,
                           size_t valid)
{
    (void)context, (void)stream;
    if (size != RIVAL_BYTES)
        return;
    for (CUpti_Activity *record = NULL; !cuptiActivityGetNextRecord(buffer, valid, &record);)
        rival_kernels += record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
    free(buffer);
}

void standin_rival_start(void)
{
    standin_init();
    cuptiActivityRegisterCallbacks(rival_request, rival_complete);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_RUNTIME);
}

int64_t standin_rival_stop(void)
{
    standin_wait();
    cuptiActivityDisable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    cuptiActivityDisable(CUPTI_ACTIVITY_KIND_RUNTIME);
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    return rival_kernels;
}
