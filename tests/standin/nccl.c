/* Simulated NCCL, for ranks on one host. They meet in a mapped file for each communicator.
 *
 * A group's calls on one communicator are one kernel, which runs until its peers' kernels have all
 * begun, and then for the time of the transfer. A call that does not match its peer's never ends.
 */
#include "gpu.h"

#include <fcntl.h>
#include <nccl.h>
#include <nvtx3/nvToolsExt.h>
#include <nvtx3/nvToolsExtPayload.h>
#include <sys/mman.h>

#define MAX_CALLS 128            /* in a group */
#define SLOTS (2 * MAX_CALLS)    /* a rank is at most one group ahead of its peers */
#define PAYLOAD_BYTES (16 << 10) /* a larger call only takes its time */
#define LATENCY_NS 10000
#define GB_PER_S 10

enum operation {
    ALL_REDUCE,
    ALL_GATHER,
    REDUCE_SCATTER,
    BROADCAST,
    REDUCE,
    ALL_TO_ALL,
    GATHER,
    SEND,
    RECV
};

/* What one rank says of one call. */
struct slot {
    _Atomic uint64_t number; /* written last */
    enum operation operation;
    size_t bytes;
    int64_t start_ns;
    char payload[PAYLOAD_BYTES];
};

/* Each rank numbers its collectives, and its sends to and receives from each peer. */
enum {
    COLLECTIVES,
    SENDS_TO,
    RECEIVES_FROM = SENDS_TO + DEVICES,
    CHANNELS = RECEIVES_FROM + DEVICES
};

struct shared {
    _Atomic int joined;
    struct {
        _Atomic int number;
        int colour, key;
    } splits[2][DEVICES];
    struct slot slots[DEVICES][CHANNELS][SLOTS];
};

struct ncclComm {
    struct shared *shared;
    ncclUniqueId id;
    int rank, size, splits;
    uint64_t issued[CHANNELS];
    _Atomic bool is_aborted;
};

struct request {
    enum operation operation;
    const void *from;
    void *to;
    size_t count;
    ncclDataType_t type;
    ncclComm_t comm;
    cudaStream_t stream;
    int peer; /* or the root */
    ncclRedOp_t reduction;
    uint64_t number;
};

struct group {
    int count;
    bool is_posted;
    struct request requests[MAX_CALLS];
};

static _Thread_local struct group open_group;
static _Thread_local int group_depth;

/* ---- NVTX, as the real library uses it ---- */

static nvtxDomainHandle_t domain;

static void create_domain(void) { domain = nvtxDomainCreateA("NCCL"); }

static int push(const char *name)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_domain);
    nvtxEventAttributes_t event = {NVTX_VERSION, NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                   .messageType = NVTX_MESSAGE_TYPE_ASCII, .message.ascii = name};
    return nvtxDomainRangePushEx(domain, &event);
}

static void pop(int *level) { nvtxDomainRangePop(domain); }
static void pop_with_payload(int *level) { nvtxRangePopPayload(domain, NULL, 0); }

#define RANGE int level __attribute__((cleanup(pop))) = push(__func__)
#define COMMUNICATOR_RANGE int level __attribute__((cleanup(pop_with_payload))) = push(__func__)

/* ---- A kernel's part, under the GPU's lock ---- */

static size_t bytes_of(const struct request *request)
{
    switch (request->type) {
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64: return 8 * request->count;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32: return 4 * request->count;
    case ncclFloat16:
    case ncclBfloat16: return 2 * request->count;
    default: return request->count;
    }
}

static bool is_collective(const struct request *request) { return request->operation < SEND; }

/* Where `rank`, which is this one or a peer, has its side of the request. */
static int channel_of(const struct request *request, int rank)
{
    bool is_own = rank == request->comm->rank;
    if (is_collective(request))
        return COLLECTIVES;
    return ((request->operation == SEND) == is_own ? SENDS_TO : RECEIVES_FROM) +
           (is_own ? request->peer : request->comm->rank);
}

static struct slot *slot_of(const struct request *request, int rank)
{
    return &request->comm->shared->slots[rank][channel_of(request, rank)][request->number % SLOTS];
}

static bool takes_part(const struct request *request, int rank)
{
    return is_collective(request) || rank == request->peer;
}

static void *issue(const void *plan)
{
    struct group *group = memcpy(malloc(sizeof *group), plan, sizeof *group);
    for (struct request *request = group->requests; request < group->requests + group->count;
         request++)
        request->number = ++request->comm->issued[channel_of(request, request->comm->rank)];
    return group;
}

static void post(const struct request *request, int64_t start_ns)
{
    struct slot *slot = slot_of(request, request->comm->rank);
    slot->operation = is_collective(request) ? request->operation : SEND;
    slot->bytes = bytes_of(request);
    slot->start_ns = start_ns;
    if (request->from && slot->bytes <= PAYLOAD_BYTES)
        memcpy(slot->payload, request->from, slot->bytes);
    slot->number = request->number;
}

/* When the last of its peers began, or 0. */
static int64_t last_arrival_ns(const struct request *request)
{
    const struct slot *own = slot_of(request, request->comm->rank);
    int64_t last_ns = own->start_ns;
    for (int rank = 0; rank < request->comm->size; rank++) {
        if (!takes_part(request, rank))
            continue;
        const struct slot *slot = slot_of(request, rank);
        if (slot->number != own->number || slot->operation != own->operation ||
            slot->bytes != own->bytes)
            return 0;
        last_ns = slot->start_ns > last_ns ? slot->start_ns : last_ns;
    }
    return last_ns;
}

static void reduce(const struct request *request, const char *payload)
{
#define REDUCE_AS(type)                                                                            \
    for (size_t at = 0; at < request->count; at++) {                                               \
        type *total = (type *)request->to + at, value = ((const type *)payload)[at];               \
        if (request->reduction == ncclMax || request->reduction == ncclMin)                        \
            *total = (value > *total) == (request->reduction == ncclMax) ? value : *total;         \
        else                                                                                       \
            *total += value;                                                                       \
    }
    switch (request->type) {
    case ncclUint8: REDUCE_AS(uint8_t) break;
    case ncclInt32: REDUCE_AS(int32_t) break;
    case ncclInt64: REDUCE_AS(int64_t) break;
    case ncclFloat32: REDUCE_AS(float) break;
    default: break;
    }
}

/* Enough for what PyTorch itself exchanges: shapes, flags and pickles. */
static void receive(const struct request *request)
{
    size_t bytes = bytes_of(request);
    for (int rank = 0; bytes <= PAYLOAD_BYTES && rank < request->comm->size; rank++) {
        const char *payload = slot_of(request, rank)->payload;
        enum operation operation = request->operation;
        if (operation == ALL_GATHER)
            memcpy((char *)request->to + (size_t)rank * bytes, payload, bytes);
        else if ((operation == BROADCAST || operation == RECV) && rank == request->peer)
            memcpy(request->to, payload, bytes);
        else if (operation == ALL_REDUCE && rank == 0)
            memcpy(request->to, payload, bytes);
        else if (operation == ALL_REDUCE)
            reduce(request, payload);
    }
}

static int64_t meet(void *state, int64_t start_ns)
{
    struct group *group = state;
    int64_t last_ns = start_ns;
    if (group->requests[0].comm->is_aborted)
        return sim_now_ns() > start_ns ? sim_now_ns() : start_ns;
    for (int at = 0; !group->is_posted && at < group->count; at++)
        post(&group->requests[at], start_ns);
    group->is_posted = true;
    for (int at = 0; at < group->count; at++) {
        int64_t arrival_ns = last_arrival_ns(&group->requests[at]);
        if (!arrival_ns)
            return 0;
        last_ns = arrival_ns > last_ns ? arrival_ns : last_ns;
    }
    for (int at = 0; at < group->count; at++)
        receive(&group->requests[at]);
    return last_ns;
}

/* ---- Launching ---- */

static const char *kernel_name(enum operation operation)
{
#define MANGLED(length, name)                                                                      \
    "_Z" #length "ncclDevKernel_" name "24ncclDevKernelArgsStorageILm4096EE"
    switch (operation) {
    case ALL_REDUCE: return MANGLED(39, "AllReduce_Sum_f32_RING_LL");
    case ALL_GATHER: return MANGLED(31, "AllGather_RING_LL");
    case REDUCE_SCATTER: return MANGLED(43, "ReduceScatter_Sum_f32_RING_LL");
    case BROADCAST: return MANGLED(31, "Broadcast_RING_LL");
    case REDUCE: return MANGLED(36, "Reduce_Sum_f32_RING_LL");
    default: return MANGLED(22, "SendRecv");
    }
}

static void launch(const struct group *group)
{
    CALL(0, DRIVER(cuLaunchKernelEx));
    CUstream stream = sim_stream(group->requests[0].stream);
    struct work kernel = {
        KERNEL,
        LATENCY_NS,
        .name = kernel_name(group->requests[0].operation),
        .grid = {2, 1, 1},
        .block = {512, 1, 1},
        .exchange = {issue, meet, group},
    };
    for (int at = 0; at < group->count; at++)
        kernel.duration_ns += (int64_t)bytes_of(&group->requests[at]) / GB_PER_S;
    if (stream->capture) /* its plan must outlive the graph */
        kernel.exchange.plan = memcpy(malloc(sizeof *group), group, sizeof *group);
    sim_launch(&call, stream, kernel);
}

static ncclResult_t launch_unless_grouped(void)
{
    while (!group_depth && open_group.count) {
        struct group own = {0};
        ncclComm_t comm = open_group.requests[0].comm;
        int left = 0;
        for (int at = 0; at < open_group.count; at++) {
            struct request request = open_group.requests[at];
            *(request.comm == comm ? &own.requests[own.count++] : &open_group.requests[left++]) =
                request;
        }
        open_group.count = left;
        launch(&own);
    }
    return ncclSuccess;
}

static ncclResult_t add(struct request request)
{
    if (open_group.count == MAX_CALLS)
        return ncclInvalidUsage;
    open_group.requests[open_group.count++] = request;
    return launch_unless_grouped();
}

ncclResult_t ncclGroupStart(void)
{
    RANGE;
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void)
{
    RANGE;
    if (!group_depth)
        return ncclInvalidUsage;
    group_depth--;
    return launch_unless_grouped();
}

#define BUFFERS const void *from, void *to, size_t count, ncclDataType_t type
#define PLACE ncclComm_t comm, cudaStream_t stream
#define REQUEST(operation, ...)                                                                    \
    RANGE;                                                                                         \
    return add((struct request){operation, from, to, count, type, comm, stream, __VA_ARGS__})

ncclResult_t ncclAllReduce(BUFFERS, ncclRedOp_t op, PLACE) { REQUEST(ALL_REDUCE, 0, op); }
ncclResult_t ncclReduceScatter(BUFFERS, ncclRedOp_t op, PLACE) { REQUEST(REDUCE_SCATTER, 0, op); }
ncclResult_t ncclReduce(BUFFERS, ncclRedOp_t op, int root, PLACE) { REQUEST(REDUCE, root, op); }
ncclResult_t ncclAllGather(BUFFERS, PLACE) { REQUEST(ALL_GATHER); }
ncclResult_t ncclAlltoAll(BUFFERS, PLACE) { REQUEST(ALL_TO_ALL); }
ncclResult_t ncclGather(BUFFERS, int root, PLACE) { REQUEST(GATHER, root); }
ncclResult_t ncclBroadcast(BUFFERS, int root, PLACE) { REQUEST(BROADCAST, root); }

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, PLACE)
{
    return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer, PLACE)
{
    void *to = NULL;
    REQUEST(SEND, peer);
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, PLACE)
{
    const void *from = NULL;
    REQUEST(RECV, peer);
}

/* ---- Communicators. An id is the path of their file. ---- */

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    *id = (ncclUniqueId){0};
    snprintf(id->internal, sizeof id->internal, "/dev/shm/simulated-nccl-%d-%lx", getpid(),
             sim_now_ns());
    return ncclSuccess;
}

static ncclResult_t join(ncclComm_t *made, int size, ncclUniqueId id, int rank)
{
    int file = open(id.internal, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (size > DEVICES || file < 0 || ftruncate(file, sizeof(struct shared)))
        return ncclSystemError;
    struct shared *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (++shared->joined == size)
        unlink(id.internal);
    while (shared->joined < size)
        usleep(1000);
    *made = malloc(sizeof **made);
    **made = (struct ncclComm){shared, id, rank, size};
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank)
{
    COMMUNICATOR_RANGE;
    return join(made, size, id, rank);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    COMMUNICATOR_RANGE;
    return join(made, size, id, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int colour, int key, ncclComm_t *made,
                           ncclConfig_t *config)
{
    COMMUNICATOR_RANGE;
    int number = ++comm->splits, size = 0, rank = 0;
    __auto_type splits = comm->shared->splits[number % 2];
    splits[comm->rank].colour = colour;
    splits[comm->rank].key = key;
    splits[comm->rank].number = number;
    for (int other = 0; other < comm->size; other++) {
        while (splits[other].number != number)
            usleep(1000);
        if (splits[other].colour == colour) {
            size++;
            rank += splits[other].key < key || (splits[other].key == key && other < comm->rank);
        }
    }
    *made = NULL;
    if (colour == NCCL_SPLIT_NOCOLOR)
        return ncclSuccess;
    ncclUniqueId id = {0};
    snprintf(id.internal, sizeof id.internal, "%.100s.%d.%d", comm->id.internal, number, colour);
    return join(made, size, id, rank);
}

/* Kernels may still use it, so nothing is freed. */
ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    COMMUNICATOR_RANGE;
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    RANGE;
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    COMMUNICATOR_RANGE;
    comm->is_aborted = true;
    return ncclSuccess;
}

ncclResult_t ncclGetVersion(int *version)
{
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int *size)
{
    *size = comm->size;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank)
{
    *rank = comm->rank;
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error)
{
    return *error = ncclSuccess;
}

const char *ncclGetLastError(ncclComm_t comm) { return ""; }
const char *ncclGetErrorString(ncclResult_t error) { return "simulated NCCL error"; }
