/* A simulated GPU: it keeps time and moves a few bytes, and computes next to nothing.
 *
 * This is what its libraries share. They are preloaded into jobs, hence the prefix on each name. */
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <cupti_activity.h>
#include <cupti_callbacks.h>
#include <cupti_driver_cbid.h>
#include <cupti_runtime_cbid.h>
#include <cupti_version.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "standin.h"

#define DEVICES 8
#define DEVICE_BYTES (1ull << 35)
#define KERNEL_NS 3000         /* unless the job says otherwise */
#define MOVED_BYTES (1u << 20) /* a larger copy or fill only takes its time */

#define KNOBS(X)                                                                                   \
    X(correlation)    /* the latest id */                                                          \
    X(device)         /* where a script's work runs */                                             \
    X(buffer_records) /* end a buffer after this many */                                           \
    X(hold)           /* deliver nothing, unless forced */                                         \
    X(shuffle)        /* the seed for the order of delivery */                                     \
    X(stuck)          /* kernels launched now do not finish until this is cleared */               \
    X(silent_clones)  /* instantiating a graph announces no clones */                              \
    X(no_space)       /* drop and count the records of GPU work */                                 \
    X(bad_times)      /* 1: start = end = 0; 2: end before start */                                \
    X(skew_ns)        /* work starts this long before its launch */                                \
    X(nested_driver)  /* a runtime launch also makes a driver record */                            \
    X(untraced_calls) /* calls make no API record */                                               \
    X(refused)        /* a bit for each kind that cannot be enabled */                             \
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

extern struct knobs sim_knobs;
/* Guards the GPU and CUPTI alike. */
extern pthread_mutex_t sim_lock;
extern _Atomic pid_t sim_initialised_by;
extern _Thread_local int sim_current_device;
extern bool sim_has_context[DEVICES];

int64_t sim_now_ns(void);

/* ---- Calls ---- */

struct call {
    uint32_t runtime_cbid, driver_cbid; /* a runtime call may make a driver call */
    const void *parameters;
    uint32_t id;
    int64_t start_ns;
    int result;
    bool is_traced;
};

/* The lock is held from the one to the other. */
struct call sim_enter(uint32_t runtime_cbid, uint32_t driver_cbid, const void *parameters);
void sim_leave(struct call *call);

#define RUNTIME(name) CUPTI_RUNTIME_TRACE_CBID_##name
#define DRIVER(name) CUPTI_DRIVER_TRACE_CBID_##name
/* Makes the rest of the block a CUDA call, named `call`. */
#define CALL(runtime_cbid, driver_cbid)                                                            \
    struct call call __attribute__((cleanup(sim_leave))) =                                         \
        sim_enter(runtime_cbid, driver_cbid, NULL)

/* ---- Work and streams. All of these are for inside a call. ---- */

/* One recording of an event. */
struct moment {
    int64_t at_ns; /* 0 until it is known */
    int users;
};

/* Work whose end depends on other processes. */
struct exchange {
    /* Each launch of `plan`, and so each replay of a graph, gets a state of its own. */
    void *(*issue)(const void *plan);
    /* When the last peer began, or 0 while one is missing. */
    int64_t (*meet)(void *state, int64_t start_ns);
    const void *plan;
};

struct work {
    enum { KERNEL, COPY, FILL, RECORD, WAIT } kind;
    int64_t duration_ns;
    uint64_t node;

    const char *name; /* which must last for ever */
    uint32_t grid[3], block[3], shared_bytes;
    struct exchange exchange;

    size_t bytes;
    void *to;
    const void *from;
    bool owns_from;
    CUpti_ActivityMemcpyKind direction;
    CUpti_ActivityMemoryKind from_memory, to_memory;
    int peer_device;
    uint64_t pattern; /* a fill repeats its first `pattern_bytes` */
    size_t pattern_bytes;
    const int32_t *factors; /* by which the integers from `from` are multiplied */

    struct moment *moment;
};

struct CUstream_st {
    struct CUstream_st *next;
    uint32_t id;
    int device, priority;
    struct launched *first, *last; /* work whose times are not known yet */
    int64_t free_ns;
    CUgraph capture;
};

extern CUstream sim_streams;

CUstream sim_stream_with_id(int device, uint32_t id);
CUstream sim_new_stream(int priority);
/* The current device's default stream, if the handle stands for that. */
CUstream sim_stream(CUstream handle);
void sim_submit(struct call *call, CUstream stream, struct work work);
/* sim_submit, once the device's queue has room. */
void sim_launch(struct call *call, CUstream stream, struct work work);
bool sim_is_idle(CUstream stream);
bool sim_has_passed(struct moment *moment);
void sim_wait_for_stream(CUstream stream);
void sim_wait_for_moment(struct moment *moment);
void sim_wait_for_device(int device);
void sim_release(struct moment *moment);
const char *sim_lasting_name(const char *name);

/* ---- Graphs: a list of nodes, which a launch runs in order on one stream ---- */

struct CUgraphNode_st {
    struct CUgraphNode_st *next;
    struct work work;
};

struct CUgraph_st {
    uint32_t id, count;
    CUgraphNode first, last;
    bool is_invalidated;
};

void sim_begin_capture(CUstream stream);
CUgraph sim_end_capture(CUstream stream);
CUgraphNode sim_add_node(CUgraph graph, struct work work);
CUgraphExec sim_instantiate(CUgraph graph);
void sim_launch_graph(struct call *call, CUgraphExec executable, CUstream stream);
void sim_destroy_graph(CUgraph graph);
void sim_destroy_executable(CUgraphExec executable);

/* ---- From the driver, for the runtime ---- */

/* Of those in CUDA_VISIBLE_DEVICES. */
int sim_device_count(void);
CUresult sim_launch_kernel(struct call *call, const CUlaunchConfig *config, const char *name,
                           void **arguments);
