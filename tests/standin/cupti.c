/* Simulated CUPTI: as awkward as the real one is documented to be, and it aborts on misuse. */
#include "records.h"

#include <dlfcn.h>
#include <sys/syscall.h>

#define MAX_BUFFERS 16384
#define MAX_CBID 1024

struct buffer {
    uint8_t *bytes;
    size_t size, used, records;
    int64_t finished_ns;
    uint32_t owner, serial, untimed;
    bool is_full, is_stuck;
};

const int kinestream_simulated = 1;

static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static _Atomic CUpti_CallbackFunc on_api;
static void *subscriber_data;
static struct buffer buffers[MAX_BUFFERS];
static size_t buffer_count, dropped, kept_size;
static uint8_t *kept;
static bool muted[2][MAX_CBID], system_thread_ids;
static _Atomic bool watched[CUPTI_CB_DOMAIN_SIZE][MAX_CBID];
static struct {
    CUpti_TimestampCallbackFunc read;
    int64_t began, began_ns;
} tool_clock;
static pthread_cond_t filled = PTHREAD_COND_INITIALIZER;
static _Thread_local bool in_callback;
static _Thread_local struct {
    uint64_t ids[512];
    size_t depth;
} stacks[CUPTI_EXTERNAL_CORRELATION_KIND_SIZE];

static void require(bool condition, const char *rule)
{
    if (!condition) {
        fprintf(stderr, "simulated CUPTI: misuse: %s\n", rule);
        abort();
    }
}

static CUptiResult refuse(CUptiResult error)
{
    sim_knobs.misuses++;
    return error;
}

static void require_driver(void)
{
    require(sim_initialised_by, "no call may come before the driver is initialised");
    require(sim_initialised_by == getpid(), "CUPTI hangs in a forked child");
}

static void lock(void)
{
    require_driver();
    require(!in_callback, "a buffer callback runs under CUPTI's lock");
    pthread_mutex_lock(&sim_lock);
}

static CUptiResult unlock(CUptiResult result)
{
    pthread_mutex_unlock(&sim_lock);
    return result;
}

uint32_t sim_thread_id(void)
{
    static _Thread_local uint32_t tid;
    tid = tid ? tid : (uint32_t)syscall(SYS_gettid);
    return system_thread_ids ? tid : (uint32_t)pthread_self();
}

static size_t record_size(CUpti_ActivityKind kind)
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

static bool is_enabled(CUpti_ActivityKind kind) { return sim_knobs.enabled >> kind & 1; }

static bool is_work(CUpti_ActivityKind kind)
{
    return kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL || kind == CUPTI_ACTIVITY_KIND_MEMCPY ||
           kind == CUPTI_ACTIVITY_KIND_MEMCPY2 || kind == CUPTI_ACTIVITY_KIND_MEMSET;
}

static struct buffer *buffer_with_room(size_t size)
{
    uint32_t owner = CUPTI_API_VERSION >= 130000 ? sim_thread_id() : 0;
    for (size_t at = buffer_count; at--;) {
        struct buffer *buffer = &buffers[at];
        if (buffer->owner != owner || buffer->is_full)
            continue;
        size_t most = sim_knobs.buffer_records ? (size_t)sim_knobs.buffer_records : SIZE_MAX;
        if (buffer->used + size <= buffer->size && buffer->records < most)
            return buffer;
        buffer->is_full = true;
        pthread_cond_signal(&filled);
    }
    static uint32_t serials;
    struct buffer fresh = {.owner = owner, .serial = ++serials};
    size_t max_records;
    in_callback = true;
    request(&fresh.bytes, &fresh.size, &max_records);
    in_callback = false;
    if (!fresh.bytes || fresh.size < size) {
        require(CUPTI_API_VERSION >= 130000, "declining a request crashes CUPTI before 12.9");
        return NULL;
    }
    require((uintptr_t)fresh.bytes % 8 == 0, "buffers must be aligned to 8 bytes");
    require(buffer_count < MAX_BUFFERS, "the test holds back too many buffers");
    for (size_t at = 0; at < buffer_count; at++)
        require(buffers[at].bytes != fresh.bytes, "each request needs a distinct buffer");
    buffers[buffer_count] = fresh;
    return &buffers[buffer_count++];
}

static struct buffer *append(const void *record)
{
    CUpti_ActivityKind kind = ((const CUpti_Activity *)record)->kind;
    if (!is_enabled(kind))
        return NULL;
    bool has_space = !(sim_knobs.no_space && is_work(kind));
    struct buffer *buffer = has_space ? buffer_with_room(record_size(kind)) : NULL;
    if (!buffer) {
        dropped++;
        return NULL;
    }
    memcpy(buffer->bytes + buffer->used, record, record_size(kind));
    buffer->used += record_size(kind);
    buffer->records++;
    return buffer;
}

void sim_emit(const void *record) { append(record); }

/* A ticket is the buffer's serial and the record's offset, or 0. */
uint64_t sim_reserve(const void *record)
{
    struct buffer *buffer = append(record);
    if (!buffer)
        return 0;
    buffer->untimed++;
    buffer->is_stuck |= sim_knobs.stuck;
    size_t offset = buffer->used - record_size(((const CUpti_Activity *)record)->kind);
    return (uint64_t)buffer->serial << 32 | offset;
}

/* Every kind of work has its times at one offset. A forced flush may have taken the buffer. */
void sim_set_times(uint64_t ticket, int64_t start_ns, int64_t end_ns)
{
    for (size_t at = buffer_count; ticket && at--;) {
        struct buffer *buffer = &buffers[at];
        if (buffer->serial != ticket >> 32)
            continue;
        Memset *work = (Memset *)(buffer->bytes + (uint32_t)ticket);
        switch (sim_knobs.bad_times) {
        case 0: work->start = (uint64_t)start_ns, work->end = (uint64_t)end_ns; break;
        case 2: work->start = (uint64_t)end_ns, work->end = (uint64_t)start_ns; break;
        }
        buffer->untimed--;
        if (end_ns > buffer->finished_ns)
            buffer->finished_ns = end_ns;
        return;
    }
}

void sim_finish_earlier(int64_t by_ns)
{
    for (size_t at = 0; at < buffer_count; at++)
        buffers[at].finished_ns -= by_ns;
}

void sim_call_back(CUpti_CallbackDomain domain, uint32_t cbid, const void *data)
{
    CUpti_CallbackFunc callback = watched[domain][cbid] ? on_api : NULL;
    if (callback)
        callback(subscriber_data, domain, cbid, data);
}

static void call_back_at(CUpti_CallbackDomain domain, uint32_t cbid, const struct call *call,
                         CUpti_ApiCallbackSite site)
{
    if (!cbid || !watched[domain][cbid])
        return;
    CUpti_CallbackData data = {.callbackSite = site,
                               .functionParams = call->parameters,
                               .functionReturnValue = (void *)&call->result,
                               .correlationId = call->id};
    cuptiGetCallbackName(domain, cbid, &data.functionName);
    sim_call_back(domain, cbid, &data);
}

/* The driver's call lies inside the runtime's. */
void sim_call_back_for(const struct call *call, CUpti_ApiCallbackSite site)
{
    if (site == CUPTI_API_ENTER)
        call_back_at(CUPTI_CB_DOMAIN_RUNTIME_API, call->runtime_cbid, call, site);
    call_back_at(CUPTI_CB_DOMAIN_DRIVER_API, call->driver_cbid, call, site);
    if (site == CUPTI_API_EXIT)
        call_back_at(CUPTI_CB_DOMAIN_RUNTIME_API, call->runtime_cbid, call, site);
}

bool sim_begin_tracing(const struct call *call)
{
    bool is_runtime = call->runtime_cbid;
    if (!is_enabled(is_runtime ? CUPTI_ACTIVITY_KIND_RUNTIME : CUPTI_ACTIVITY_KIND_DRIVER) ||
        muted[is_runtime][is_runtime ? call->runtime_cbid : call->driver_cbid] ||
        sim_knobs.untraced_calls)
        return false;
    for (int kind = 0; kind < CUPTI_EXTERNAL_CORRELATION_KIND_SIZE; kind++) {
        if (!stacks[kind].depth)
            continue;
        CUpti_ActivityExternalCorrelation record = {
            .kind = CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION,
            .externalKind = kind,
            .externalId = stacks[kind].ids[stacks[kind].depth - 1],
            .correlationId = call->id,
        };
        append(&record);
    }
    return true;
}

/* A record that is forced out early has no times. */
static void blank_unfinished(struct buffer *buffer)
{
    for (size_t at = 0; at < buffer->used;) {
        Memset *work = (Memset *)(buffer->bytes + at);
        if (is_work(work->kind) && (int64_t)work->end > sim_now_ns())
            work->start = work->end = 0;
        at += record_size(work->kind);
    }
}

/* Kineto brings the processor's counter as its clock. */
static void convert_to_tool_clock(struct buffer *buffer)
{
    double rate = (double)((int64_t)tool_clock.read() - tool_clock.began) /
                  (double)(sim_now_ns() - tool_clock.began_ns);
    for (uint8_t *record = buffer->bytes; record < buffer->bytes + buffer->used;) {
        CUpti_ActivityKind kind = ((CUpti_Activity *)record)->kind;
        size_t offset = is_work(kind)                          ? offsetof(Memset, start)
                        : kind == CUPTI_ACTIVITY_KIND_OVERHEAD ? offsetof(Overhead, start)
                                                               : offsetof(Sync, start);
        bool has_times = kind != CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION &&
                         kind != CUPTI_ACTIVITY_KIND_CUDA_EVENT;
        int64_t *times = (int64_t *)(record + offset);
        for (int at = 0; has_times && at < 2 && times[at]; at++)
            times[at] = tool_clock.began + (int64_t)((times[at] - tool_clock.began_ns) * rate);
        record += record_size(kind);
    }
}

static void deliver(bool also_partial, bool forced)
{
    static struct buffer ready[MAX_BUFFERS];
    size_t count = 0, left = 0;
    for (size_t at = 0; at < buffer_count; at++) {
        struct buffer *buffer = &buffers[at];
        bool finished = !buffer->untimed && buffer->finished_ns <= sim_now_ns() &&
                        !(buffer->is_stuck && sim_knobs.stuck);
        if (forced || (finished && !sim_knobs.hold && (buffer->is_full || also_partial)))
            ready[count++] = *buffer;
        else
            buffers[left++] = *buffer;
    }
    buffer_count = left;
    for (unsigned seed = (unsigned)sim_knobs.shuffle; count;) {
        size_t pick = sim_knobs.shuffle ? (size_t)rand_r(&seed) % count : 0;
        struct buffer buffer = ready[pick];
        memmove(ready + pick, ready + pick + 1, (--count - pick) * sizeof *ready);
        if (forced)
            blank_unfinished(&buffer);
        if (tool_clock.read)
            convert_to_tool_clock(&buffer);
        if (sim_knobs.keep) {
            kept = realloc(kept, kept_size + buffer.used);
            memcpy(kept + kept_size, buffer.bytes, buffer.used);
            kept_size += buffer.used;
        }
        in_callback = true;
        complete(NULL, 0, buffer.bytes, buffer.size, buffer.used);
        in_callback = false;
        if (sim_knobs.shuffle)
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
    pthread_mutex_lock(&sim_lock);
    for (;;) {
        pthread_cond_wait(&filled, &sim_lock);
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
    static bool has_worker;
    lock();
    if (!has_worker) {
        has_worker = true;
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
    sim_knobs.flushes++;
    if (sim_knobs.flush_delay_ms)
        usleep((useconds_t)sim_knobs.flush_delay_ms * 1000);
    deliver(true, flags & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    return unlock(CUPTI_SUCCESS);
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind)
{
    lock();
    require(kind != CUPTI_ACTIVITY_KIND_KERNEL, "this kind serialises the GPU");
    require(request, "callbacks come before any kind");
    if (sim_knobs.refused >> kind & 1)
        return unlock(CUPTI_ERROR_NOT_SUPPORTED);
    if ((kind == CUPTI_ACTIVITY_KIND_MEMCPY2 && !is_enabled(CUPTI_ACTIVITY_KIND_MEMCPY)) ||
        (kind == CUPTI_ACTIVITY_KIND_CUDA_EVENT &&
         !is_enabled(CUPTI_ACTIVITY_KIND_SYNCHRONIZATION)))
        return unlock(refuse(CUPTI_ERROR_NOT_COMPATIBLE));
    if (kind == CUPTI_ACTIVITY_KIND_RUNTIME || kind == CUPTI_ACTIVITY_KIND_DRIVER)
        memset(muted[kind == CUPTI_ACTIVITY_KIND_RUNTIME], 0, sizeof *muted);
    sim_knobs.enabled |= 1LL << kind;
    return unlock(CUPTI_SUCCESS);
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind)
{
    lock();
    sim_knobs.enabled &= ~(1LL << kind);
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
    require(sim_initialised_by, "no call may come before the driver is initialised");
    require(stacks[kind].depth < 512, "ids are pushed and never popped");
    stacks[kind].ids[stacks[kind].depth++] = id;
    sim_knobs.pushes++;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t *id)
{
    if (!stacks[kind].depth)
        return refuse(CUPTI_ERROR_QUEUE_EMPTY);
    stacks[kind].depth--;
    if (id)
        *id = stacks[kind].ids[stacks[kind].depth];
    sim_knobs.pops++;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *subscriber, CUpti_CallbackFunc callback,
                           void *user)
{
    lock();
    if (sim_knobs.subscribed)
        return unlock(CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED);
    sim_knobs.subscribed = true;
    subscriber_data = user;
    on_api = callback;
    *subscriber = (CUpti_SubscriberHandle)&on_api;
    return unlock(CUPTI_SUCCESS);
}

static void watch_domain(CUpti_CallbackDomain domain, bool watch)
{
    for (size_t cbid = 0; cbid < MAX_CBID; cbid++)
        watched[domain][cbid] = watch;
}

static void forget_subscriber(void)
{
    sim_knobs.subscribed = false;
    on_api = NULL;
    for (int domain = 0; domain < CUPTI_CB_DOMAIN_SIZE; domain++)
        watch_domain(domain, false);
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle subscriber)
{
    lock();
    require(subscriber == (CUpti_SubscriberHandle)&on_api, "only the subscriber may unsubscribe");
    forget_subscriber();
    return unlock(CUPTI_SUCCESS);
}

/* Only this detaches CUPTI. Buffers that were not flushed never come back. */
CUptiResult cuptiFinalize(void)
{
    lock();
    forget_subscriber();
    sim_knobs.enabled = 0;
    buffer_count = 0;
    request = NULL;
    tool_clock.read = NULL;
    system_thread_ids = false;
    return unlock(CUPTI_SUCCESS);
}

CUptiResult cuptiEnableDomain(uint32_t enable, CUpti_SubscriberHandle subscriber,
                              CUpti_CallbackDomain domain)
{
    lock();
    require(subscriber && domain < CUPTI_CB_DOMAIN_SIZE, "a callback needs a subscriber");
    watch_domain(domain, enable);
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
    require(!sim_knobs.enabled, "the type of thread ids must not change in mid-run");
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
    *version = sim_knobs.version ? (uint32_t)sim_knobs.version : CUPTI_API_VERSION;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetTimestamp(uint64_t *now)
{
    require_driver();
    *now = tool_clock.read ? tool_clock.read() : (uint64_t)sim_now_ns();
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc read)
{
    lock();
    if (tool_clock.read != read) {
        tool_clock.read = read;
        tool_clock.began = (int64_t)read();
        tool_clock.began_ns = sim_now_ns();
    }
    return unlock(CUPTI_SUCCESS);
}

/* No attribute changes what is simulated. */
CUptiResult cuptiActivitySetAttribute(CUpti_ActivityAttribute which, size_t *size, void *value)
{
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t cbid, const char **name)
{
    if (real_callback_name)
        return real_callback_name(domain, cbid, name);
    /* Each line of these is `CBID(domain, call)`, made from NVIDIA's header. */
#define CBID(domain, call) [CUPTI_##domain##_TRACE_CBID_##call] = #call,
    static const char *const driver[MAX_CBID] = {
#include "driver_cbids.inc"
    };
    static const char *const runtime[MAX_CBID] = {
#include "runtime_cbids.inc"
    };
    if (cbid < MAX_CBID &&
        (*name = (domain == CUPTI_CB_DOMAIN_DRIVER_API ? driver : runtime)[cbid]))
        return CUPTI_SUCCESS;
    return CUPTI_ERROR_INVALID_PARAMETER;
}
