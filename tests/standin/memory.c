/* The simulated libcudart's memory. A device's is the host's, and costs nothing until it is used.
 */
#include "runtime.h"

#include <search.h>
#include <sys/mman.h>

#define ON_DEVICE CUPTI_ACTIVITY_MEMORY_KIND_DEVICE
#define PINNED CUPTI_ACTIVITY_MEMORY_KIND_PINNED
#define PAGEABLE CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE
#define LEAST_NS 1000
#define DEVICE_GB_PER_S 1000
#define BUS_GB_PER_S 10

struct range {
    char *start;
    size_t bytes;
    CUpti_ActivityMemoryKind kind;
    int device;
};

static void *ranges;
static size_t used_bytes[DEVICES];

static int compare_ranges(const void *first, const void *second)
{
    const struct range *a = first, *b = second;
    return a->start + a->bytes <= b->start ? -1 : b->start + b->bytes <= a->start;
}

static struct range *range_at(const void *pointer)
{
    static struct range unknown = {.kind = PAGEABLE, .device = cudaInvalidDeviceId};
    struct range **found = tfind(&(struct range){(char *)pointer, 1}, &ranges, compare_ranges);
    return found ? *found : &unknown;
}

static void *add_range(void *start, size_t bytes, CUpti_ActivityMemoryKind kind)
{
    struct range *range = malloc(sizeof *range);
    *range = (struct range){start, bytes, kind, sim_current_device};
    tsearch(range, &ranges, compare_ranges);
    return start;
}

static void *allocate(size_t bytes, CUpti_ActivityMemoryKind kind)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    sim_has_context[sim_current_device] = true;
    return bytes ? add_range(mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0), bytes, kind)
                 : NULL;
}

/* Freeing waits for the device. */
static cudaError_t remove_range(struct call *call, void *start, bool unmap)
{
    struct range *range = range_at(start);
    if (!start || call->result)
        return call->result;
    if (range->start != start)
        return sim_fail(call, cudaErrorInvalidValue);
    sim_wait_for_device(range->device);
    if (range->kind == ON_DEVICE)
        used_bytes[range->device] -= range->bytes;
    if (unmap)
        munmap(start, range->bytes);
    tdelete(range, &ranges, compare_ranges);
    free(range);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **pointer, size_t bytes)
{
    RUNTIME_CALL(cudaMalloc_v3020);
    if (bytes > DEVICE_BYTES - used_bytes[sim_current_device])
        return sim_fail(&call, cudaErrorMemoryAllocation);
    used_bytes[sim_current_device] += bytes;
    *pointer = allocate(bytes, ON_DEVICE);
    return call.result;
}

cudaError_t cudaFree(void *pointer)
{
    RUNTIME_CALL(cudaFree_v3020);
    sim_has_context[sim_current_device] = true;
    return remove_range(&call, pointer, true);
}

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned flags)
{
    RUNTIME_CALL(cudaHostAlloc_v3020);
    *pointer = allocate(bytes, PINNED);
    return call.result;
}

cudaError_t cudaFreeHost(void *pointer)
{
    RUNTIME_CALL(cudaFreeHost_v3020);
    return remove_range(&call, pointer, true);
}

cudaError_t cudaHostRegister(void *pointer, size_t bytes, unsigned flags)
{
    RUNTIME_CALL(cudaHostRegister_v4000);
    add_range(pointer, bytes, PINNED);
    return call.result;
}

cudaError_t cudaHostUnregister(void *pointer)
{
    RUNTIME_CALL(cudaHostUnregister_v4000);
    return remove_range(&call, pointer, false);
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    RUNTIME_CALL(cudaMemGetInfo_v3020);
    *total_bytes = DEVICE_BYTES;
    *free_bytes = DEVICE_BYTES - used_bytes[sim_current_device];
    return call.result;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer)
{
    RUNTIME_CALL(cudaPointerGetAttributes_v4000);
    const struct range *range = range_at(pointer);
    *attributes = (struct cudaPointerAttributes){
        .type = range->kind == ON_DEVICE ? cudaMemoryTypeDevice
                : range->kind == PINNED  ? cudaMemoryTypeHost
                                         : cudaMemoryTypeUnregistered,
        .device = range->device,
        .devicePointer = range->kind == PAGEABLE ? NULL : (void *)pointer,
        .hostPointer = range->kind == ON_DEVICE ? NULL : (void *)pointer,
    };
    return call.result;
}

static CUpti_ActivityMemcpyKind direction_of(const struct range *from, const struct range *to)
{
    if (from->kind != ON_DEVICE)
        return to->kind == ON_DEVICE ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD
                                     : CUPTI_ACTIVITY_MEMCPY_KIND_HTOH;
    if (to->kind != ON_DEVICE)
        return CUPTI_ACTIVITY_MEMCPY_KIND_DTOH;
    return from->device == to->device ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOD
                                      : CUPTI_ACTIVITY_MEMCPY_KIND_PTOP;
}

/* Pageable memory is free for the job again when the call returns, in either direction. */
static cudaError_t copy(struct call *call, void *to, const void *from, size_t bytes,
                        CUstream stream)
{
    const struct range *source = range_at(from), *target = range_at(to);
    struct work work = {
        COPY,
        .bytes = bytes,
        .to = to,
        .from = from,
        .direction = direction_of(source, target),
        .from_memory = source->kind,
        .to_memory = target->kind,
        .peer_device = target->device,
    };
    bool is_local = work.direction == CUPTI_ACTIVITY_MEMCPY_KIND_DTOD;
    work.duration_ns = LEAST_NS + (int64_t)bytes / (is_local ? DEVICE_GB_PER_S : BUS_GB_PER_S);
    if (source->kind == PAGEABLE && bytes <= MOVED_BYTES && !stream->capture) {
        work.from = memcpy(malloc(bytes), from, bytes);
        work.owns_from = true;
    }
    sim_launch(call, stream, work);
    if (work.to_memory == PAGEABLE && !stream->capture)
        sim_wait_for_stream(stream);
    return call->result;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    RUNTIME_CALL(cudaMemcpyAsync_v3020);
    return copy(&call, to, from, bytes, sim_stream(stream));
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind)
{
    RUNTIME_CALL(cudaMemcpy_v3020);
    copy(&call, to, from, bytes, sim_stream(NULL));
    if (range_at(from)->kind != ON_DEVICE || range_at(to)->kind != ON_DEVICE)
        sim_wait_for_stream(sim_stream(NULL));
    return call.result;
}

static cudaError_t fill(struct call *call, void *to, int value, size_t bytes, CUstream stream)
{
    int64_t duration_ns = LEAST_NS + (int64_t)bytes / DEVICE_GB_PER_S;
    struct work work = {
        FILL, duration_ns, .bytes = bytes, .to = to, .pattern = (uint8_t)value, .pattern_bytes = 1};
    sim_launch(call, stream, work);
    return call->result;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream)
{
    RUNTIME_CALL(cudaMemsetAsync_v3020);
    return fill(&call, to, value, bytes, sim_stream(stream));
}

cudaError_t cudaMemset(void *to, int value, size_t bytes)
{
    RUNTIME_CALL(cudaMemset_v3020);
    return fill(&call, to, value, bytes, sim_stream(NULL));
}
