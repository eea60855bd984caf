/* The CUPTI half: as awkward as the real one is documented to be, and it aborts on misuse. */
#include "state.h"

#include <dlfcn.h>
#include <stdio.h>
#include <sys/syscall.h>

#define MAX_BUFFERS 16384
#define MAX_CBID 1024

struct buffer {
    uint8_t *bytes;
    size_t size, used, records;
    int64_t finished_ns;
    uint32_t owner;
    bool is_full, is_stuck;
};

const int kinestream_simulated = 1;
struct knobs knobs;
pthread_mutex_t cupti_lock = PTHREAD_MUTEX_INITIALIZER;
_Atomic pid_t initialised_by;

static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static CUpti_CallbackFunc on_api;
static struct buffer buffers[MAX_BUFFERS];
static size_t buffer_count, dropped, kept_size;
static uint8_t *kept;
static bool muted[2][MAX_CBID], watched[CUPTI_CB_DOMAIN_SIZE][MAX_CBID], system_thread_ids;
static pthread_cond_t filled = PTHREAD_COND_INITIALIZER;
static _Thread_local bool in_callback;
static _Thread_local struct {
    uint64_t ids[512];
    size_t depth;
} stacks[CUPTI_EXTERNAL_CORRELATION_KIND_SIZE];

static void require(bool condition, const char *rule)
{
    if (!condition) {
        fprintf(stderr, "stand-in libcupti: misuse: %s\n", rule);
        abort();
    }
}

static CUptiResult refuse(CUptiResult error)
{
    knobs.misuses++;
    return error;
}

static void require_driver(void)
{
    require(initialised_by, "no call may come before the driver is initialised");
    require(initialised_by == getpid(), "CUPTI hangs in a forked child");
}

static void lock(void)
{
    require_driver();
    require(!in_callback, "a buffer callback runs under CUPTI's lock");
    pthread_mutex_lock(&cupti_lock);
}

static CUptiResult unlock(CUptiResult result)
{
    pthread_mutex_unlock(&cupti_lock);
    return result;
}

int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

uint32_t thread_id(void)
{
    static _Thread_local uint32_t tid;
    tid = tid ? tid : (uint32_t)syscall(SYS_gettid);
    return system_thread_ids ? tid : (uint32_t)pthread_self();
}

size_t record_size(CUpti_ActivityKind kind)
{
    switch (kind) {
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL: return sizeof(Kernel);
    case CUPTI_ACTIVITY_KIND_MEMCPY: return sizeof(Memcpy);
    case CUPTI_ACTIVITY_KIND_MEMCPY2: return sizeof(PeerCopy);
    case CUPTI_ACTIVITY_KIND_MEMSET: return sizeof(Memset);
    case CUPTI_ACTIVITY_KIND_RUNTIME:
    case CUPTI_ACTIVITY_KIND_DRIVER: return sizeof(CUpti_ActivityAPI);
    case CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION: return sizeof(CUpti_ActivityExternalCorrelation);
    case CUPTI_ACTIVITY_KIND_SYNCHRONIZATION: return sizeof(Sync);
    case CUPTI_ACTIVITY_KIND_CUDA_EVENT: return sizeof(CudaEvent);
    case CUPTI_ACTIVITY_KIND_OVERHEAD: return sizeof(Overhead);
    default: return 0;
    }
}

static bool is_enabled(CUpti_ActivityKind kind) { return knobs.enabled >> kind & 1; }

static bool is_work(CUpti_ActivityKind kind)
{
    return kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL || kind == CUPTI_ACTIVITY_KIND_MEMCPY ||
           kind == CUPTI_ACTIVITY_KIND_MEMCPY2 || kind == CUPTI_ACTIVITY_KIND_MEMSET;
}

static struct buffer *buffer_with_room(size_t size)
{
    uint32_t owner = CUPTI_API_VERSION >= 130000 ? thread_id() : 0;
    for (size_t at = buffer_count; at--;) {
        struct buffer *buffer = &buffers[at];
        if (buffer->owner != owner || buffer->is_full)
            continue;
        size_t most = knobs.buffer_records ? (size_t)knobs.buffer_records : SIZE_MAX;
        if (buffer->used + size <= buffer->size && buffer->records < most)
            return buffer;
        buffer->is_full = true;
        pthread_cond_signal(&filled);
    }
    struct buffer fresh = {.owner = owner};
    size_t max_records;
    in_callback = true;
    request(&fresh.bytes, &fresh.size, &max_records);
    in_callback = false;
    require(fresh.bytes && fresh.size >= size, "declining a request crashes CUPTI before 12.9");
    require((uintptr_t)fresh.bytes % 8 == 0, "buffers must be aligned to 8 bytes");
    require(buffer_count < MAX_BUFFERS, "the test holds back too many buffers");
    for (size_t at = 0; at < buffer_count; at++)
        require(buffers[at].bytes != fresh.bytes, "each request needs a distinct buffer");
    buffers[buffer_count] = fresh;
    return &buffers[buffer_count++];
}

void emit(const void *record, int64_t finished_ns)
{
    CUpti_ActivityKind kind = ((const CUpti_Activity *)record)->kind;
    if (!is_enabled(kind))
        return;
    if (knobs.no_space && is_work(kind)) {
        dropped++;
        return;
    }
    struct buffer *buffer = buffer_with_room(record_size(kind));
    memcpy(buffer->bytes + buffer->used, record, record_size(kind));
    buffer->used += record_size(kind);
    buffer->records++;
    buffer->is_stuck |= knobs.stuck && is_work(kind);
    if (finished_ns > buffer->finished_ns)
        buffer->finished_ns = finished_ns;
}

void finish_earlier(int64_t by_ns)
{
    for (size_t at = 0; at < buffer_count; at++)
        buffers[at].finished_ns -= by_ns;
}

void call_back(CUpti_CallbackDomain domain, uint32_t cbid, const void *data)
{
    if (on_api && watched[domain][cbid])
        on_api(NULL, domain, cbid, data);
}

bool enter_call(bool runtime, uint32_t cbid, uint32_t correlation)
{
    if (cbid == CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000 || !runtime) {
        for (int site = 0; site < 2; site++)
            call_back(CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, NULL);
    }
    if (!is_enabled(runtime ? CUPTI_ACTIVITY_KIND_RUNTIME : CUPTI_ACTIVITY_KIND_DRIVER) ||
        muted[runtime][cbid] || knobs.untraced_calls)
        return false;
    for (int kind = 0; kind < CUPTI_EXTERNAL_CORRELATION_KIND_SIZE; kind++) {
        if (stacks[kind].depth)
            emit(&(CUpti_ActivityExternalCorrelation){.kind =
                                                          CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION,
                                                      .externalKind = kind,
                                                      .externalId =
                                                          stacks[kind].ids[stacks[kind].depth - 1],
                                                      .correlationId = correlation},
                 0);
    }
    return true;
}

/* A record that is forced out early has no times. Every kind of work has them at one offset. */
static void blank_unfinished(struct buffer *buffer)
{
    for (size_t at = 0; at < buffer->used;) {
        Memset *work = (Memset *)(buffer->bytes + at);
        if (is_work(work->kind) && (int64_t)work->end > now_ns())
            work->start = work->end = 0;
        at += record_size(work->kind);
    }
}

static void deliver(bool also_partial, bool forced)
{
    static struct buffer ready[MAX_BUFFERS];
    size_t count = 0, left = 0;
    for (size_t at = 0; at < buffer_count; at++) {
        struct buffer *buffer = &buffers[at];
        bool finished = buffer->finished_ns <= now_ns() && !(buffer->is_stuck && knobs.stuck);
        if (forced || (finished && !knobs.hold && (buffer->is_full || also_partial)))
            ready[count++] = *buffer;
        else
            buffers[left++] = *buffer;
    }
    buffer_count = left;
    for (unsigned seed = (unsigned)knobs.shuffle; count;) {
        size_t pick = knobs.shuffle ? (size_t)rand_r(&seed) % count : 0;
        struct buffer buffer = ready[pick];
        memmove(ready + pick, ready + pick + 1, (--count - pick) * sizeof *ready);
        if (forced)
            blank_unfinished(&buffer);
        if (knobs.keep) {
            kept = realloc(kept, kept_size + buffer.used);
            memcpy(kept + kept_size, buffer.bytes, buffer.used);
            kept_size += buffer.used;
        }
        in_callback = true;
        complete(NULL, 0, buffer.bytes, buffer.size, buffer.used);
        in_callback = false;
        if (knobs.shuffle)
            usleep(2000); /* so that the collector ships between two buffers */
    }
}

size_t standin_kept(uint8_t **bytes)
{
    lock();
    size_t size = kept_size;
    *bytes = kept;
    unlock(CUPTI_SUCCESS);
    return size;
}

static void *deliver_full_buffers(void *unused)
{
    pthread_mutex_lock(&cupti_lock);
    for (;;) {
        pthread_cond_wait(&filled, &cupti_lock);
        deliver(false, false);
    }
    return unused;
}

static void *real_function(const char *name)
{
    const char *path = getenv("STANDIN_REAL_LIBCUPTI");
    void *library = path ? dlopen(path, RTLD_NOW) : NULL;
    require(library || !path, "STANDIN_REAL_LIBCUPTI must load");
    return library ? dlsym(library, name) : NULL;
}

static __typeof__(cuptiActivityGetNextRecord) *real_next_record;
static __typeof__(cuptiGetCallbackName) *real_callback_name;

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc on_request,
                                           CUpti_BuffersCallbackCompleteFunc on_complete)
{
    lock();
    if (!request) {
        pthread_t worker;
        pthread_create(&worker, NULL, deliver_full_buffers, NULL);
        pthread_detach(worker);
        real_next_record = real_function("cuptiActivityGetNextRecord");
        real_callback_name = real_function("cuptiGetCallbackName");
    }
    request = on_request;
    complete = on_complete;
    return unlock(CUPTI_SUCCESS);
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *buffer, size_t valid, CUpti_Activity **record)
{
    if (real_next_record)
        return real_next_record(buffer, valid, record);
    uint8_t *next = *record ? (uint8_t *)*record + record_size((*record)->kind) : buffer;
    if (next >= buffer + valid)
        return CUPTI_ERROR_MAX_LIMIT_REACHED;
    *record = (CUpti_Activity *)next;
    return record_size((*record)->kind) ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_KIND;
}

CUptiResult cuptiActivityFlushAll(uint32_t flags)
{
    lock();
    knobs.flushes++;
    if (knobs.flush_delay_ms)
        usleep((useconds_t)knobs.flush_delay_ms * 1000);
    deliver(true, flags & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    return unlock(CUPTI_SUCCESS);
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind)
{
    lock();
    require(kind != CUPTI_ACTIVITY_KIND_KERNEL, "this kind serialises the GPU");
    require(request, "callbacks come before any kind");
    if (knobs.refused >> kind & 1)
        return unlock(CUPTI_ERROR_NOT_SUPPORTED);
    if ((kind == CUPTI_ACTIVITY_KIND_MEMCPY2 && !is_enabled(CUPTI_ACTIVITY_KIND_MEMCPY)) ||
        (kind == CUPTI_ACTIVITY_KIND_CUDA_EVENT &&
         !is_enabled(CUPTI_ACTIVITY_KIND_SYNCHRONIZATION)))
        return unlock(refuse(CUPTI_ERROR_NOT_COMPATIBLE));
    if (kind == CUPTI_ACTIVITY_KIND_RUNTIME || kind == CUPTI_ACTIVITY_KIND_DRIVER)
        memset(muted[kind == CUPTI_ACTIVITY_KIND_RUNTIME], 0, sizeof *muted);
    knobs.enabled |= 1LL << kind;
    return unlock(CUPTI_SUCCESS);
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind)
{
    lock();
    knobs.enabled &= ~(1LL << kind);
    return unlock(CUPTI_SUCCESS);
}

#if CUPTI_API_VERSION >= 23
CUptiResult cuptiActivityEnableRuntimeApi(CUpti_CallbackId cbid, uint8_t enable)
{
    lock();
    muted[true][cbid] = !enable;
    return unlock(CUPTI_SUCCESS);
}

CUptiResult cuptiActivityEnableDriverApi(CUpti_CallbackId cbid, uint8_t enable)
{
    lock();
    muted[false][cbid] = !enable;
    return unlock(CUPTI_SUCCESS);
}
#endif

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *count)
{
    lock();
    require(!context && !stream, "drops are counted globally");
    *count = dropped;
    dropped = 0;
    return unlock(CUPTI_SUCCESS);
}

CUptiResult cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t id)
{
    require(initialised_by, "no call may come before the driver is initialised");
    require(stacks[kind].depth < 512, "ids are pushed and never popped");
    stacks[kind].ids[stacks[kind].depth++] = id;
    knobs.pushes++;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t *id)
{
    if (!stacks[kind].depth)
        return refuse(CUPTI_ERROR_QUEUE_EMPTY);
    *id = stacks[kind].ids[--stacks[kind].depth];
    knobs.pops++;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *subscriber, CUpti_CallbackFunc callback,
                           void *user)
{
    lock();
    (void)user;
    if (knobs.subscribed)
        return unlock(CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED);
    knobs.subscribed = true;
    on_api = callback;
    *subscriber = (CUpti_SubscriberHandle)&on_api;
    return unlock(CUPTI_SUCCESS);
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle subscriber)
{
    lock();
    require(subscriber == (CUpti_SubscriberHandle)&on_api, "only the subscriber may unsubscribe");
    knobs.subscribed = false;
    on_api = NULL;
    return unlock(CUPTI_SUCCESS);
}

CUptiResult cuptiEnableCallback(uint32_t enable, CUpti_SubscriberHandle subscriber,
                                CUpti_CallbackDomain domain, CUpti_CallbackId cbid)
{
    lock();
    require(subscriber && domain < CUPTI_CB_DOMAIN_SIZE, "a callback needs a subscriber");
    watched[domain][cbid] = enable;
    return unlock(CUPTI_SUCCESS);
}

CUptiResult cuptiSetThreadIdType(CUpti_ActivityThreadIdType type)
{
    lock();
    require(!knobs.enabled, "the type of thread ids must not change in mid-run");
    system_thread_ids = type == CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM;
    return unlock(CUPTI_SUCCESS);
}

CUptiResult cuptiGetResultString(CUptiResult result, const char **name)
{
    *name =
        result == CUPTI_ERROR_NOT_SUPPORTED ? "CUPTI_ERROR_NOT_SUPPORTED" : "CUPTI_ERROR_UNKNOWN";
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetVersion(uint32_t *version)
{
    require_driver();
    *version = knobs.version ? (uint32_t)knobs.version : CUPTI_API_VERSION;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetTimestamp(uint64_t *now)
{
    require_driver();
    *now = (uint64_t)now_ns();
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t cbid, const char **name)
{
    if (real_callback_name)
        return real_callback_name(domain, cbid, name);
#define NAME(prefix, call)                                                                         \
    case prefix##call: *name = #call; return CUPTI_SUCCESS
    if (domain == CUPTI_CB_DOMAIN_DRIVER_API) {
        switch (cbid) {
            NAME(CUPTI_DRIVER_TRACE_CBID_, cuLaunchKernel);
        }
    } else {
        switch (cbid) {
            NAME(CUPTI_RUNTIME_TRACE_CBID_, cudaLaunchKernel_v7000);
            NAME(CUPTI_RUNTIME_TRACE_CBID_, cudaMemcpyAsync_v3020);
            NAME(CUPTI_RUNTIME_TRACE_CBID_, cudaMemsetAsync_v3020);
            NAME(CUPTI_RUNTIME_TRACE_CBID_, cudaGraphLaunch_v10000);
            NAME(CUPTI_RUNTIME_TRACE_CBID_, cudaEventRecord_v3020);
            NAME(CUPTI_RUNTIME_TRACE_CBID_, cudaEventQuery_v3020);
            NAME(CUPTI_RUNTIME_TRACE_CBID_, cudaStreamSynchronize_v3020);
        }
    }
    return CUPTI_ERROR_INVALID_PARAMETER;
}
