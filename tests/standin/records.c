/* Fills in CUPTI's records. */
#include "records.h"

#define CONTEXT(device) (1 + (uint32_t)(device))

static void emit_api(const struct call *call, CUpti_ActivityKind kind, uint32_t cbid,
                     int64_t start_ns)
{
    sim_emit(&(CUpti_ActivityAPI){
        .kind = kind,
        .cbid = cbid,
        .start = (uint64_t)start_ns,
        .end = (uint64_t)sim_now_ns(),
        .processId = (uint32_t)sim_initialised_by,
        .threadId = sim_thread_id(),
        .correlationId = call->id,
        .returnValue = (uint32_t)call->result,
    });
}

void sim_emit_call(const struct call *call)
{
    if (!call->runtime_cbid) {
        emit_api(call, CUPTI_ACTIVITY_KIND_DRIVER, call->driver_cbid, call->start_ns);
        return;
    }
    if (call->driver_cbid && sim_knobs.nested_driver)
        emit_api(call, CUPTI_ACTIVITY_KIND_DRIVER, call->driver_cbid, sim_now_ns());
    emit_api(call, CUPTI_ACTIVITY_KIND_RUNTIME, call->runtime_cbid, call->start_ns);
}

void sim_emit_sync(const struct call *call, int type, int device, uint32_t stream, uint32_t event)
{
    sim_emit(&(Sync){
        .kind = CUPTI_ACTIVITY_KIND_SYNCHRONIZATION,
        .type = type,
        .start = (uint64_t)call->start_ns,
        .end = (uint64_t)sim_now_ns(),
        .correlationId = call->id,
        .contextId = CONTEXT(device),
        .streamId = stream,
        .cudaEventId = event,
#if CUPTI_API_VERSION >= 26
        .returnValue = (uint32_t)call->result,
#endif
    });
}

void sim_emit_event(const struct call *call, CUstream stream, uint32_t event)
{
    sim_emit(&(CudaEvent){
        .kind = CUPTI_ACTIVITY_KIND_CUDA_EVENT,
        .correlationId = call->id,
        .contextId = CONTEXT(stream->device),
        .streamId = stream->id,
        .eventId = event,
    });
}

uint64_t sim_emit_work(const struct call *call, CUstream stream, const struct work *work)
{
#define WORK(record_kind)                                                                          \
    .kind = CUPTI_ACTIVITY_KIND_##record_kind, .deviceId = (uint32_t)stream->device,               \
    .contextId = CONTEXT(stream->device), .streamId = stream->id, .correlationId = call->id,       \
    .graphId = (uint32_t)(work->node >> 32), .graphNodeId = work->node
#define MEMORIES                                                                                   \
    .copyKind = work->direction, .srcKind = work->from_memory, .dstKind = work->to_memory

    if (work->kind == KERNEL)
        return sim_reserve(&(Kernel){
            WORK(CONCURRENT_KERNEL),
            .name = work->name,
            .gridX = work->grid[0],
            .gridY = work->grid[1],
            .gridZ = work->grid[2],
            .blockX = work->block[0],
            .blockY = work->block[1],
            .blockZ = work->block[2],
            .registersPerThread = 40,
            .staticSharedMemory = 1024,
            .dynamicSharedMemory = work->shared_bytes,
        });
    if (work->kind == FILL)
        return sim_reserve(&(Memset){
            WORK(MEMSET),
            .bytes = work->bytes,
            .value = (uint32_t)work->pattern,
            .flags = CUPTI_ACTIVITY_FLAG_MEMSET_ASYNC,
            .memoryKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE,
        });
    if (work->direction != CUPTI_ACTIVITY_MEMCPY_KIND_PTOP)
        return sim_reserve(&(Memcpy){WORK(MEMCPY), MEMORIES, .bytes = work->bytes});
    return sim_reserve(&(PeerCopy){
        WORK(MEMCPY2),
        MEMORIES,
        .bytes = work->bytes,
        .srcDeviceId = (uint32_t)stream->device,
        .srcContextId = CONTEXT(stream->device),
        .dstDeviceId = (uint32_t)work->peer_device,
        .dstContextId = CONTEXT(work->peer_device),
    });
}
