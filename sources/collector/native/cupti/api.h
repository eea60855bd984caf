/* The part of CUPTI that the collector uses, declared here so that building needs no toolkit and
 * one binary serves every release. The tests hold these numbers against NVIDIA's headers. */
#pragma once
#include "../core/base.h"

enum {
    KIND_MEMCPY = 1,
    KIND_MEMSET = 2,
    KIND_DRIVER = 4,
    KIND_RUNTIME = 5,
    KIND_CONCURRENT_KERNEL = 10, /* kind 3 would serialise the GPU */
    KIND_OVERHEAD = 17,
    KIND_MEMCPY_PEER = 22,
    KIND_CUDA_EVENT = 36,
    KIND_SYNCHRONIZATION = 38,
    KIND_EXTERNAL_CORRELATION = 39,

    DOMAIN_DRIVER = 1,
    DOMAIN_RUNTIME = 2,
    DOMAIN_RESOURCE = 3,
    GRAPH_DESTROYED = 10,
    NODE_CREATED = 13,
    EXECUTABLE_CREATED = 18,
    EXECUTABLE_DESTROYED = 19,
    NODE_CLONED = 20,
    SITE_EXIT = 1,
    EXTERNAL_CUSTOM2 = 5, /* PyTorch uses CUSTOM0 and CUSTOM1 */
    THREAD_ID_SYSTEM = 1,
    FLUSH_FORCED = 1,
    ERROR_END_OF_BUFFER = 12,
    ERROR_OTHER_SUBSCRIBER = 39,
    CUDA_NOT_READY = 600,
};

/* What a callback is given begins with these. */
struct api_data {
    int site;
    const char *function;
    const void *parameters, *result;
};

struct resource_data {
    void *context, *stream;
    const void *descriptor;
};

struct graph_data {
    void *graph, *original_graph, *node, *original_node;
    int node_type;
    void *dependency, *executable;
};

typedef void request_callback(uint8_t **buffer, size_t *size, size_t *max_records);
typedef void complete_callback(void *context, uint32_t stream, uint8_t *buffer, size_t size,
                               size_t valid);
typedef void api_callback(void *user, int domain, uint32_t cbid, const void *data);

/* Each returns a CUptiResult. A libcupti may lack the optional ones, which are then NULL. */
#define CUPTI_FUNCTIONS(NEEDED, OPTIONAL)                                                          \
    NEEDED(GetVersion, uint32_t *version)                                                          \
    NEEDED(GetTimestamp, uint64_t *now)                                                            \
    NEEDED(GetCallbackName, int domain, uint32_t cbid, const char **name)                          \
    NEEDED(Subscribe, void **subscriber, api_callback *callback, void *user)                       \
    NEEDED(Unsubscribe, void *subscriber)                                                          \
    NEEDED(EnableCallback, uint32_t enable, void *subscriber, int domain, uint32_t cbid)           \
    NEEDED(SetThreadIdType, int type)                                                              \
    NEEDED(ActivityRegisterCallbacks, request_callback *request, complete_callback *complete)      \
    NEEDED(ActivityEnable, int kind)                                                               \
    NEEDED(ActivityDisable, int kind)                                                              \
    NEEDED(ActivityFlushAll, uint32_t flags)                                                       \
    NEEDED(ActivityGetNextRecord, uint8_t *buffer, size_t valid, uint8_t **record)                 \
    NEEDED(ActivityGetNumDroppedRecords, void *context, uint32_t stream, size_t *dropped)          \
    NEEDED(ActivityPushExternalCorrelationId, int kind, uint64_t id)                               \
    NEEDED(ActivityPopExternalCorrelationId, int kind, uint64_t *id)                               \
    OPTIONAL(GetResultString, int result, const char **name)                                       \
    OPTIONAL(GetGraphNodeId, void *node, uint64_t *id)                                             \
    OPTIONAL(GetGraphId, void *graph, uint32_t *id)                                                \
    OPTIONAL(GetGraphExecId, void *executable, uint32_t *id)          /* from 12.3 */              \
    OPTIONAL(ActivityEnableRuntimeApi, uint32_t cbid, uint8_t enable) /* from 12.5 */              \
    OPTIONAL(ActivityEnableDriverApi, uint32_t cbid, uint8_t enable)  /* from 12.5 */

#define CUPTI_POINTER(name, ...) int (*name)(__VA_ARGS__);
struct cupti {
    uint32_t version;
    CUPTI_FUNCTIONS(CUPTI_POINTER, CUPTI_POINTER)
};
