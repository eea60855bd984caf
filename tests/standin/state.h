/* What the stand-in's CUPTI half and its driver half share. Built against NVIDIA's own headers. */
#define _GNU_SOURCE
#include <cupti_activity.h>
#include <cupti_callbacks.h>
#include <cupti_driver_cbid.h>
#include <cupti_runtime_cbid.h>
#include <cupti_version.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "standin.h"

#if CUPTI_API_VERSION >= 130400
typedef CUpti_ActivityKernel13 Kernel;
typedef CUpti_ActivityMemcpy7 Memcpy;
typedef CUpti_ActivityMemcpyPtoP5 PeerCopy;
typedef CUpti_ActivityMemset5 Memset;
typedef CUpti_ActivityCudaEvent3 CudaEvent;
#else
typedef CUpti_ActivityMemcpyPtoP4 PeerCopy;
typedef CUpti_ActivityMemset4 Memset;
#if CUPTI_API_VERSION >= 130100
typedef CUpti_ActivityKernel11 Kernel;
#else
typedef CUpti_ActivityKernel9 Kernel;
#endif
#if CUPTI_API_VERSION >= 26
typedef CUpti_ActivityMemcpy6 Memcpy;
typedef CUpti_ActivityCudaEvent2 CudaEvent;
#else
typedef CUpti_ActivityMemcpy5 Memcpy;
typedef CUpti_ActivityCudaEvent CudaEvent;
#endif
#endif
#if CUPTI_API_VERSION >= 26
typedef CUpti_ActivitySynchronization2 Sync;
typedef CUpti_ActivityOverhead3 Overhead;
#else
typedef CUpti_ActivitySynchronization Sync;
typedef CUpti_ActivityOverhead Overhead;
#endif

#define KNOBS(X)                                                                                   \
    X(correlation)    /* the latest id */                                                          \
    X(device)         /* where work runs */                                                        \
    X(buffer_records) /* end a buffer after this many */                                           \
    X(hold)           /* deliver nothing, unless forced */                                         \
    X(shuffle)        /* the seed for the order of delivery */                                     \
    X(stuck)          /* kernels launched now do not finish until this is cleared */               \
    X(capturing)      /* launches yield no work */                                                 \
    X(silent_clones)  /* instantiating a graph announces no clones */                              \
    X(no_space)       /* drop and count the records of GPU work */                                 \
    X(bad_times)      /* 1: start = end = 0; 2: end before start */                                \
    X(skew_ns)        /* work starts this long before its launch */                                \
    X(nested_driver)  /* a runtime launch also makes a driver record */                            \
    X(untraced_calls) /* calls make no API record */                                               \
    X(refused)        /* a bit for each kind that cannot be enabled */                             \
    X(pageable)       /* copies come from pageable memory */                                       \
    X(flush_delay_ms)                                                                              \
    X(version)                                                                                     \
    X(keep)                                                                                        \
    X(pushes)                                                                                      \
    X(pops)                                                                                        \
    X(flushes)                                                                                     \
    X(misuses)                                                                                     \
    X(enabled) /* a bit per kind */                                                                \
    X(subscribed)

struct knobs {
#define DECLARE(name) _Atomic int64_t name;
    KNOBS(DECLARE)
};

extern struct knobs knobs;
extern pthread_mutex_t cupti_lock;
extern _Atomic pid_t initialised_by;

int64_t now_ns(void);
size_t record_size(CUpti_ActivityKind kind);
/* Under cupti_lock. The record's buffer is held back until `finished_ns`. */
void emit(const void *record, int64_t finished_ns);
/* Under cupti_lock: for all the buffers that are held back. */
void finish_earlier(int64_t by_ns);
/* Under cupti_lock: the records that precede a call's own. Returns whether it is traced. */
bool enter_call(bool runtime, uint32_t cbid, uint32_t correlation);
uint32_t thread_id(void);
/* To the subscriber, if it has asked for this. */
void call_back(CUpti_CallbackDomain domain, uint32_t cbid, const void *data);

struct work {
    const char *kernel; /* NULL for a fill */
    uint64_t bytes;
    int64_t duration_ns;
};
/* Returns whether a capture is going on, and has taken this work. */
bool capture(struct work work);
bool graph_node_at(void *executable, uint32_t at, uint64_t *id, struct work *work);
