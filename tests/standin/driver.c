/* The driver half: CUDA calls that leave CUPTI records, and a GPU that only keeps time. */
#include "state.h"

#include <dlfcn.h>
#include <search.h>

#define STREAMS 256
#define CONTEXT (1 + (uint32_t)knobs.device)

static int64_t stream_free_ns[STREAMS], idle_ns;

void standin_init(void)
{
    pid_t nobody = 0;
    if (!atomic_compare_exchange_strong(&initialised_by, &nobody, getpid()))
        return;
    const char *path = getenv("CUDA_INJECTION64_PATH");
    void *library = path ? dlopen(path, RTLD_NOW) : NULL;
    int (*initialise)(void) = library ? dlsym(library, "InitializeInjection") : NULL;
    for (int call = 0; initialise && call < 2; call++) /* a tool must bear being called again */
        initialise();
}

static _Atomic int64_t *knob_named(const char *wanted)
{
#define MATCH(name)                                                                                \
    if (!strcmp(wanted, #name))                                                                    \
        return &knobs.name;
    KNOBS(MATCH)
    abort();
}

void standin_set(const char *knob, int64_t value) { *knob_named(knob) = value; }
int64_t standin_get(const char *knob) { return *knob_named(knob); }

struct call {
    bool runtime, traced;
    uint32_t cbid, id;
    int64_t start_ns;
    uint32_t result;
};

/* A GPU does not stop and wait for a wall clock that was set back. */
static void follow_clock(int64_t wall_ns)
{
    static int64_t latest_ns;
    if (wall_ns < latest_ns) {
        for (size_t stream = 0; stream < STREAMS; stream++)
            stream_free_ns[stream] -= latest_ns - wall_ns;
        idle_ns -= latest_ns - wall_ns;
        finish_earlier(latest_ns - wall_ns);
    }
    latest_ns = wall_ns;
}

static struct call enter(bool runtime, uint32_t cbid)
{
    if (!initialised_by)
        standin_init();
    pthread_mutex_lock(&cupti_lock);
    struct call call = {runtime, false, cbid, (uint32_t)++knobs.correlation, now_ns()};
    follow_clock(call.start_ns);
    call.traced = enter_call(runtime, cbid, call.id);
    return call;
}

static void emit_call(struct call call)
{
    static pid_t pid;
    pid = pid ? pid : getpid();
    if (call.traced)
        emit(&(CUpti_ActivityAPI){.kind = call.runtime ? CUPTI_ACTIVITY_KIND_RUNTIME
                                                       : CUPTI_ACTIVITY_KIND_DRIVER,
                                  .cbid = call.cbid,
                                  .start = (uint64_t)call.start_ns,
                                  .end = (uint64_t)now_ns(),
                                  .processId = (uint32_t)pid,
                                  .threadId = thread_id(),
                                  .correlationId = call.id,
                                  .returnValue = call.result},
             0);
}

/* The call's record comes last, so work is always ahead of its own launch. */
static uint32_t leave(struct call call)
{
    emit_call(call);
    pthread_mutex_unlock(&cupti_lock);
    return call.id;
}

struct period {
    uint64_t start, end;
    int64_t finished_ns;
};

static struct period schedule(struct call call, uint32_t stream, int64_t duration_ns)
{
    int64_t *free_ns = &stream_free_ns[stream % STREAMS], start = call.start_ns + 3000;
    start = knobs.skew_ns ? call.start_ns - knobs.skew_ns : start > *free_ns ? start : *free_ns;
    int64_t end = *free_ns = start + duration_ns;
    idle_ns = end > idle_ns ? end : idle_ns;
    if (knobs.bad_times)
        return knobs.bad_times == 1 ? (struct period){0, 0, end} : (struct period){end, start, end};
    return (struct period){start, end, end};
}

#define WORK(record_kind)                                                                          \
    .kind = record_kind, .start = period.start, .end = period.end, .streamId = stream,             \
    .deviceId = (uint32_t)knobs.device, .contextId = CONTEXT, .correlationId = call.id

/* Records share their names, which outlive the caller's string. */
static const char *shared_name(const char *name)
{
    static void *names;
    int (*compare)(const void *, const void *) = (int (*)(const void *, const void *))strcmp;
    const char **found = tfind(name, &names, compare);
    return *(found ? found : (const char **)tsearch(strdup(name), &names, compare));
}

static void run_kernel(struct call call, const char *name, uint32_t stream, int64_t duration_ns,
                       uint64_t node)
{
    if (knobs.capturing || (!node && capture((struct work){shared_name(name), 0, duration_ns})))
        return;
    struct period period = schedule(call, stream, duration_ns);
    emit(&(Kernel){WORK(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL), .name = shared_name(name),
                   .gridX = 128, .gridY = 2, .gridZ = 3, .blockX = 256, .blockY = 4, .blockZ = 1,
                   .registersPerThread = 40, .staticSharedMemory = 1024, .dynamicSharedMemory = 96,
                   .graphId = (uint32_t)(node >> 32), .graphNodeId = node},
         period.finished_ns);
}

uint32_t standin_launch(const char *kernel, uint32_t stream, int64_t duration_ns)
{
    struct call call = enter(true, CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000);
    run_kernel(call, kernel, stream, duration_ns, 0);
    if (knobs.nested_driver)
        emit_call((struct call){false, call.traced, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, call.id,
                                now_ns()});
    return leave(call);
}

uint32_t standin_driver_launch(const char *kernel, uint32_t stream, int64_t duration_ns)
{
    struct call call = enter(false, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel);
    run_kernel(call, kernel, stream, duration_ns, 0);
    return leave(call);
}

uint32_t standin_graph_launch(const char *kernel, uint32_t nodes, uint32_t stream)
{
    struct call call = enter(true, CUPTI_RUNTIME_TRACE_CBID_cudaGraphLaunch_v10000);
    for (uint32_t node = 1; node <= nodes; node++)
        run_kernel(call, kernel, stream, 100, 9ULL << 32 | node);
    return leave(call);
}

uint32_t standin_memcpy(uint64_t bytes, uint32_t stream, int64_t duration_ns, int peer_device)
{
    struct call call = enter(true, CUPTI_RUNTIME_TRACE_CBID_cudaMemcpyAsync_v3020);
    struct period period = schedule(call, stream, duration_ns);
    if (peer_device < 0)
        emit(&(Memcpy){WORK(CUPTI_ACTIVITY_KIND_MEMCPY), .bytes = bytes,
                       .copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_HTOD,
                       .srcKind = knobs.pageable ? CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE
                                                 : CUPTI_ACTIVITY_MEMORY_KIND_PINNED,
                       .dstKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE},
             period.finished_ns);
    else
        emit(&(PeerCopy){WORK(CUPTI_ACTIVITY_KIND_MEMCPY2), .bytes = bytes,
                         .copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_PTOP,
                         .srcKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE,
                         .dstKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE,
                         .srcDeviceId = (uint32_t)knobs.device, .srcContextId = CONTEXT,
                         .dstDeviceId = (uint32_t)peer_device, .dstContextId = 77},
             period.finished_ns);
    return leave(call);
}

static void run_fill(struct call call, uint32_t stream, struct work work, uint64_t node)
{
    struct period period = schedule(call, stream, work.duration_ns);
    emit(&(Memset){WORK(CUPTI_ACTIVITY_KIND_MEMSET), .bytes = work.bytes, .value = 255, .flags = 1,
                   .memoryKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE,
                   .graphId = (uint32_t)(node >> 32), .graphNodeId = node},
         period.finished_ns);
}

uint32_t standin_memset(uint64_t bytes, uint32_t stream, int64_t duration_ns)
{
    struct call call = enter(true, CUPTI_RUNTIME_TRACE_CBID_cudaMemsetAsync_v3020);
    struct work work = {NULL, bytes, duration_ns};
    if (!capture(work))
        run_fill(call, stream, work, 0);
    return leave(call);
}

uint32_t standin_replay(void *executable, uint32_t stream)
{
    struct call call = enter(true, CUPTI_RUNTIME_TRACE_CBID_cudaGraphLaunch_v10000);
    struct work work;
    uint64_t node;
    for (uint32_t at = 0; graph_node_at(executable, at, &node, &work); at++) {
        if (work.kernel)
            run_kernel(call, work.kernel, stream, work.duration_ns, node);
        else
            run_fill(call, stream, work, node);
    }
    return leave(call);
}

uint32_t standin_query_event(int is_ready)
{
    struct call call = enter(true, CUPTI_RUNTIME_TRACE_CBID_cudaEventQuery_v3020);
    call.result = is_ready ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
    Sync sync = {.kind = CUPTI_ACTIVITY_KIND_SYNCHRONIZATION,
                 .type = CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_EVENT_SYNCHRONIZE,
                 .start = (uint64_t)call.start_ns,
                 .end = (uint64_t)now_ns(),
                 .correlationId = call.id,
                 .contextId = CONTEXT};
#if CUPTI_API_VERSION >= 26
    sync.returnValue = call.result;
#endif
    emit(&sync, 0);
    return leave(call);
}

uint32_t standin_event_record(uint32_t event, uint32_t stream)
{
    struct call call = enter(true, CUPTI_RUNTIME_TRACE_CBID_cudaEventRecord_v3020);
    emit(&(CudaEvent){.kind = CUPTI_ACTIVITY_KIND_CUDA_EVENT,
                      .correlationId = call.id,
                      .contextId = CONTEXT,
                      .streamId = stream,
                      .eventId = event},
         0);
    return leave(call);
}

uint32_t standin_sync(int type, uint32_t event, uint32_t stream)
{
    struct call call = enter(true, CUPTI_RUNTIME_TRACE_CBID_cudaStreamSynchronize_v3020);
    emit(&(Sync){.kind = CUPTI_ACTIVITY_KIND_SYNCHRONIZATION,
                 .type = type,
                 .start = (uint64_t)call.start_ns,
                 .end = (uint64_t)now_ns(),
                 .correlationId = call.id,
                 .contextId = CONTEXT,
                 .streamId = stream,
                 .cudaEventId = event},
         0);
    return leave(call);
}

uint32_t standin_call(int is_runtime, uint32_t cbid) { return leave(enter(is_runtime, cbid)); }

void standin_overhead(void)
{
    pthread_mutex_lock(&cupti_lock);
    Overhead overhead = {.kind = CUPTI_ACTIVITY_KIND_OVERHEAD,
                         .overheadKind = CUPTI_ACTIVITY_OVERHEAD_CUPTI_INSTRUMENTATION,
                         .objectKind = CUPTI_ACTIVITY_OBJECT_THREAD,
                         .objectId.pt = {(uint32_t)getpid(), thread_id()},
                         .start = (uint64_t)now_ns(),
                         .end = (uint64_t)now_ns() + 10};
#if CUPTI_API_VERSION >= 26
    if (knobs.enabled >> overhead.kind & 1)
        overhead.overheadData = malloc(16); /* the client must free it */
#endif
    emit(&overhead, 0);
    pthread_mutex_unlock(&cupti_lock);
}

void standin_wait(void)
{
    pthread_mutex_lock(&cupti_lock);
    int64_t until_ns = idle_ns;
    pthread_mutex_unlock(&cupti_lock);
    while (now_ns() <= until_ns)
        usleep(100);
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
