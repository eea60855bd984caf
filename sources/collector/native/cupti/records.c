#include "records.h"
#include "graphs.h"
#include "load.h"

#define READ(type, offset) (*(type *)memcpy(&(type){0}, raw + (offset), sizeof(type)))
#define U16(offset) READ(uint16_t, offset)
#define U32(offset) READ(uint32_t, offset)
#define U64(offset) READ(uint64_t, offset)
#define MAX_CBID 2048

/* Calls that frameworks make around every launch and that explain nothing. A deny-list, so that
 * a new way to launch is never missed. */
static const uint32_t runtime_noise[] = {
    10 /* GetLastError */,
    16 /* SetDevice */,
    17 /* GetDevice */,
    133,
    134,
    136 /* event create and destroy */,
};
/* Under a budget these go too. They only ask for or set a value, and launch or wait for nothing.
 * A call has an id for each of its versions, and another for per-thread streams. */
static const uint32_t runtime_queries[] = {
    11,                           /* PeekAtLastError */
    15,                           /* FuncGetAttributes */
    138,                          /* EventQuery */
    139, 486,                     /* EventElapsedTime */
    151,                          /* PointerGetAttributes */
    200,                          /* DeviceGetAttribute */
    203, 237,                     /* StreamGetPriority */
    205,                          /* DeviceGetStreamPriorityRange */
    207, 210, 251,                /* OccupancyMaxActiveBlocks */
    273,                          /* FuncSetAttribute */
    317, 318,                     /* StreamIsCapturing */
    324, 325, 409, 410, 461, 462, /* StreamGetCaptureInfo */
};
static const uint32_t driver_noise[] = {
    304 /* CtxGetCurrent */,
    310 /* PointerGetAttribute */,
    392 /* DevicePrimaryCtxGetState */,
    686 /* KernelGetAttribute */,
};

_Atomic int64_t gpu_clock_offset_ns;
_Atomic bool gpu_has_worked, flush_is_forced;
_Atomic uint64_t id_era;
_Atomic int64_t id_era_began_ns;

/* Calls begun in this period, the latest in which they were not wanted, are discarded. */
static _Atomic int64_t unwanted_from_ns, unwanted_until_ns;

static _Atomic bool queries_are_muted;

static pthread_mutex_t cache_lock = PTHREAD_MUTEX_INITIALIZER;
static struct text *api_texts[2][MAX_CBID];
static struct name_cache kernel_names;

void records_want_calls(bool wanted)
{
    if (wanted && unwanted_until_ns == INT64_MAX) {
        unwanted_until_ns = wall_ns();
    } else if (!wanted && unwanted_until_ns != INT64_MAX) {
        unwanted_from_ns = wall_ns();
        unwanted_until_ns = INT64_MAX;
    }
}

void records_mute_noise(bool muted)
{
    for (size_t at = 0; cupti.ActivityEnableRuntimeApi && at < COUNT(runtime_noise); at++)
        cupti.ActivityEnableRuntimeApi(runtime_noise[at], !muted);
    for (size_t at = 0; cupti.ActivityEnableDriverApi && at < COUNT(driver_noise); at++)
        cupti.ActivityEnableDriverApi(driver_noise[at], !muted);
}

void records_mute_queries(bool muted)
{
    if (atomic_exchange(&queries_are_muted, muted) == muted)
        return;
    for (size_t at = 0; cupti.ActivityEnableRuntimeApi && at < COUNT(runtime_queries); at++)
        cupti.ActivityEnableRuntimeApi(runtime_queries[at], !muted);
}

static bool is_among(uint32_t cbid, const uint32_t *cbids, size_t count)
{
    while (count && cbids[count - 1] != cbid)
        count--;
    return count;
}

/* Before 12.5 CUPTI cannot mute a call, and these arrive. */
static bool is_noise(bool runtime, uint32_t cbid)
{
    if (!runtime)
        return is_among(cbid, driver_noise, COUNT(driver_noise));
    return is_among(cbid, runtime_noise, COUNT(runtime_noise)) ||
           (queries_are_muted && is_among(cbid, runtime_queries, COUNT(runtime_queries)));
}

static struct text *api_text(bool runtime, uint32_t cbid)
{
    if (cbid < MAX_CBID && api_texts[runtime][cbid])
        return api_texts[runtime][cbid];
    const char *name = NULL;
    char bytes[160];
    if (cupti.GetCallbackName(runtime ? DOMAIN_RUNTIME : DOMAIN_DRIVER, cbid, &name) || !name)
        name = "";
    size_t size = strnlen(name, sizeof bytes - sizeof cbid);
    memcpy(bytes, &cbid, sizeof cbid);
    memcpy(bytes + sizeof cbid, name, size);
    struct text *text = text_of(KS_TEXT_API, bytes, sizeof cbid + size, true);
    if (cbid < MAX_CBID && text && text->id)
        api_texts[runtime][cbid] = text;
    return text;
}

static void read_times(struct ks_record *record, const uint8_t *raw, size_t offset)
{
    uint64_t start = U64(offset), end = U64(offset + 8), shift = (uint64_t)gpu_clock_offset_ns;
    /* Zero means that CUPTI has no time for it, which the agent must still see. */
    record->start_ns = start ? (int64_t)(start + shift) : 0;
    record->end_ns = end ? (int64_t)(end + shift) : 0;
}

/* A node leaves `place`, so that the nodes of all graphs share texts as eager launches do. */
static void read_node(struct ks_record *record, struct ks_place *place)
{
    record->link = graphs_link_of(place->graph_node);
    if (place->graph == place->graph_node >> 32) {
        record->flags |= KS_IN_GRAPH;
        record->origin = place->graph;
        record->id |= place->graph_node << 32;
        place->graph_node = place->graph = 0;
    }
}

static void read_work(struct entry *entry, const uint8_t *raw, uint32_t id, struct ks_place *place)
{
    read_times(&entry->record, raw, 16);
    entry->record.id = id;
    if (place->graph_node)
        read_node(&entry->record, place);
    entry->record.device = (int16_t)place->device;
    entry->record.tid = place->stream;
    if (!atomic_load_explicit(&gpu_has_worked, memory_order_relaxed))
        gpu_has_worked = true;
}

static void read_kernel(struct entry *entry, const uint8_t *raw)
{
    struct ks_kernel kernel = {
        .place = {U32(40), U32(44), U32(48), U32(156), U64(144)},
        .shared_memory = U32(76) + U32(80),
        .registers = U16(6),
    };
    memcpy(kernel.grid, raw + 52, sizeof kernel.grid);
    memcpy(kernel.block, raw + 64, sizeof kernel.block);
    read_work(entry, raw, U32(92), &kernel.place);
    entry->record.kind = KS_KERNEL;
    const char *name = READ(const char *, 104);
    entry->name = text_of_name(KS_TEXT_SYMBOL, name ? name : "", &kernel_names);
    entry->detail = text_of(KS_TEXT_KERNEL, &kernel, sizeof kernel, false);
}

static void read_memcpy(struct entry *entry, const uint8_t *raw, bool peer)
{
    struct ks_memcpy copy = {
        .place = {U32(32), U32(36), U32(40), U32(peer ? 80 : 72), U64(peer ? 72 : 64)},
        .bytes = U64(8),
        .copy_kind = raw[4],
        .source_kind = raw[5],
        .target_kind = raw[6],
        .is_peer = peer,
        .source_device = peer ? U32(44) : 0,
        .target_device = peer ? U32(52) : 0,
    };
    read_work(entry, raw, U32(peer ? 60 : 44), &copy.place);
    entry->record.kind = KS_MEMCPY;
    entry->record.value = (int64_t)copy.bytes;
    entry->name = text_share(entry->detail = text_of(KS_TEXT_MEMCPY, &copy, sizeof copy, false));
}

static void read_memset(struct entry *entry, const uint8_t *raw)
{
    struct ks_memset set = {{U32(32), U32(36), U32(40), U32(72), U64(64)}, U64(8), U16(50), 0};
    read_work(entry, raw, U32(44), &set.place);
    entry->record.kind = KS_MEMSET;
    entry->record.value = (int64_t)set.bytes;
    entry->name = text_share(entry->detail = text_of(KS_TEXT_MEMSET, &set, sizeof set, false));
}

static bool read_call(struct entry *entry, const uint8_t *raw, bool runtime)
{
    read_times(&entry->record, raw, 8);
    int64_t start_ns = entry->record.start_ns;
    if (is_noise(runtime, U32(4)) || (start_ns >= unwanted_from_ns && start_ns < unwanted_until_ns))
        return false;
    entry->record.kind = runtime ? KS_RUNTIME : KS_DRIVER;
    entry->record.tid = U32(28);
    entry->record.id = U32(32);
    entry->name = text_share(entry->detail = api_text(runtime, U32(4)));
    return true;
}

static bool read_sync(struct entry *entry, const uint8_t *raw)
{
    enum { FIRST_VERSION_WITH_RESULT = 26 };
    if (cupti.version >= FIRST_VERSION_WITH_RESULT && U32(48) == CUDA_NOT_READY)
        return false; /* a query, which has waited for nothing */
    struct ks_sync sync = {U32(4), U32(28)};
    read_times(&entry->record, raw, 8);
    entry->record.kind = KS_SYNC;
    entry->record.id = U32(24);
    entry->record.tid = U32(32);
    entry->record.value = U32(36);
    entry->name = text_share(entry->detail = text_of(KS_TEXT_SYNC, &sync, sizeof sync, true));
    return true;
}

static void read_overhead(struct entry *entry, const uint8_t *raw)
{
    enum { OBJECT_THREAD = 2, FIRST_VERSION_WITH_DATA = 22 };
    if (cupti.version >= FIRST_VERSION_WITH_DATA)
        free(READ(void *, 48)); /* CUPTI leaves this to its client */
    read_times(&entry->record, raw, 24);
    entry->record.kind = KS_OVERHEAD;
    entry->record.tid = U32(8) == OBJECT_THREAD ? U32(16) : 0;
    entry->name = text_share(entry->detail = text_of(KS_TEXT_OVERHEAD, raw + 4, 4, true));
}

/* Returns false for a record that is not to be shipped. */
static bool read_record(struct entry *entry, const uint8_t *raw, bool is_of_this_era)
{
    struct ks_record *record = &entry->record;
    switch (U32(0)) {
    case KIND_CONCURRENT_KERNEL: read_kernel(entry, raw); return true;
    case KIND_MEMCPY:
    case KIND_MEMCPY_PEER: read_memcpy(entry, raw, U32(0) == KIND_MEMCPY_PEER); return true;
    case KIND_MEMSET: read_memset(entry, raw); return true;
    case KIND_RUNTIME:
    case KIND_DRIVER: return read_call(entry, raw, U32(0) == KIND_RUNTIME);
    case KIND_SYNCHRONIZATION: return read_sync(entry, raw);
    case KIND_OVERHEAD: read_overhead(entry, raw); return true;
    case KIND_CUDA_EVENT:
        record->kind = KS_CUDA_EVENT;
        record->id = U32(4);
        record->tid = U32(12);
        record->value = U32(16);
        return true;
    case KIND_EXTERNAL_CORRELATION:
        record->kind = KS_EXTERNAL;
        record->value = (int64_t)(U64(8) & ~ERA_BITS);
        record->id = U32(16);
        return U32(4) == EXTERNAL_CUSTOM2 && (!is_of_this_era || (U64(8) & ERA_BITS) == id_era);
    default: return false;
    }
}

static void keep(struct entry *entry, struct queue *into)
{
    if (entry->record.kind < KS_EXTERNAL && !(entry->name && entry->detail))
        entry_drop(entry, KS_DROP_MEMORY);
    else
        queue_push(into, entry, false);
}

/* Before 12.8 only a query's call says that it was not ready. The two records lie side by side. */
static uint32_t unready_call(const uint8_t *raw)
{
    bool is_call = U32(0) == KIND_RUNTIME || U32(0) == KIND_DRIVER;
    return is_call && U32(36) == CUDA_NOT_READY ? U32(32) : 0;
}

static void settle_sync(struct entry *sync, uint32_t unready, struct queue *into)
{
    if (unready && sync->record.id == unready)
        entry_release(sync);
    else
        keep(sync, into);
    sync->record.kind = 0;
}

void records_decode(uint8_t *buffer, size_t valid, uint32_t number, int64_t requested_ns,
                    struct queue *into)
{
    uint8_t *raw = NULL, flags = flush_is_forced ? KS_FORCED : 0;
    int error = ERROR_END_OF_BUFFER;
    struct entry sync = {0}; /* held until the next record has been seen */
    uint32_t unready = 0;
    pthread_mutex_lock(&cache_lock);
    while (valid && !(error = cupti.ActivityGetNextRecord(buffer, valid, &raw))) {
        struct entry entry = {.record = {.origin = number, .device = -1, .flags = flags}};
        unready = unready_call(raw) ? unready_call(raw) : unready;
        if (sync.record.kind)
            settle_sync(&sync, unready, into);
        if (!read_record(&entry, raw, requested_ns > id_era_began_ns))
            continue;
        if (entry.record.kind == KS_SYNC)
            sync = entry;
        else
            keep(&entry, into);
    }
    if (sync.record.kind)
        settle_sync(&sync, unready, into);
    pthread_mutex_unlock(&cache_lock);
    if (error != ERROR_END_OF_BUFFER)
        dropped[KS_DROP_UNREADABLE]++;
}
