/* The part of CUPTI that the collector uses, declared here so that building needs no toolkit and
 * one binary serves every release. The tests hold these numbers against NVIDIA's headers. */
#ifndef KS_CUPTI_API_H
#define KS_CUPTI_API_H

#include "internal.h"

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
    EXTERNAL_CUSTOM2 = 5, /* PyTorch uses CUSTOM0 and CUSTOM1 */
    THREAD_ID_SYSTEM = 1,
    FLUSH_FORCED = 1,
    ERROR_END_OF_BUFFER = 12,
    ERROR_OTHER_SUBSCRIBER = 39,
};

typedef void request_callback(uint8_t **buffer, size_t *size, size_t *max_records);
typedef void complete_callback(void *context, uint32_t stream, uint8_t *buffer, size_t size,
                               size_t valid);
typedef void api_callback(void *user, int domain, uint32_t cbid, const void *data);

struct cupti {
    uint32_t version;
    int (*GetVersion)(uint32_t *version);
    int (*GetTimestamp)(uint64_t *now);
    int (*GetCallbackName)(int domain, uint32_t cbid, const char **name);
    int (*Subscribe)(void **subscriber, api_callback *callback, void *user);
    int (*Unsubscribe)(void *subscriber);
    int (*EnableCallback)(uint32_t enable, void *subscriber, int domain, uint32_t cbid);
    int (*SetThreadIdType)(int type);
    int (*ActivityRegisterCallbacks)(request_callback *request, complete_callback *complete);
    int (*ActivityEnable)(int kind);
    int (*ActivityDisable)(int kind);
    int (*ActivityFlushAll)(uint32_t flags);
    int (*ActivityGetNextRecord)(uint8_t *buffer, size_t valid, uint8_t **record);
    int (*ActivityGetNumDroppedRecords)(void *context, uint32_t stream, size_t *dropped);
    int (*ActivityPushExternalCorrelationId)(int kind, uint64_t id);
    int (*ActivityPopExternalCorrelationId)(int kind, uint64_t *id);
    /* NULL before 12.5 */
    int (*ActivityEnableRuntimeApi)(uint32_t cbid, uint8_t enable);
    int (*ActivityEnableDriverApi)(uint32_t cbid, uint8_t enable);
};

extern struct cupti cupti;

/* cupti_load.c. On failure these say why, in the "gpu" fact. */
bool cupti_load(void);
bool cuda_runs(void);
void cuda_check_for_driver(void);
void cuda_describe_devices(void);
void gpu_status(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* cupti_buffers.c */
request_callback buffer_requested;
complete_callback buffer_completed;
extern _Atomic bool buffers_forced;
/* How many callbacks CUPTI has made, and how many bytes of ours it holds. */
void buffers_traffic(uint64_t *callbacks, size_t *held_bytes);
void buffers_forget_after_fork(void);

/* cupti_records.c */
extern _Atomic int64_t gpu_clock_offset_ns;
extern _Atomic bool gpu_has_worked;
#define ERA_BITS 0xff00000000000000u
extern _Atomic uint64_t id_era;
extern _Atomic int64_t id_era_began_ns;
void records_decode(uint8_t *buffer, size_t valid, uint32_t number, int64_t requested_ns,
                    struct queue *into);
void records_want_calls(bool wanted);
void records_mute_noise(bool muted);

#endif
