/* What a thread has open. spans.c keeps it, and turns.c, enclosing.c and snapshot.c see it too. */
#pragma once
#include "clock.h"
#include "op_ids.h"
#include "queue.h"

struct open_span {
    struct entry entry; /* of kind 0 for a push made while paused */
    uintptr_t key;
    uint16_t followed; /* its place in turns.c, or that of a turn's annotation; 0 if it has none */
    bool pushed;       /* by spans_push, or as a turn, so only its own thread can end it */
    bool is_handed_over; /* a turn in an executor */
};

struct thread {
    /* Contended only for the moment in which the shipper, or a thread that ends one of these
     * spans, looks in. */
    _Atomic bool locked;
    struct open_span *open;
    size_t depth, capacity;
    struct queue closed;
    struct text *name;
    pthread_t handle;
    uint32_t named_to; /* the connection that knows the name */
    int (*is_in_op)(const void *state);
    const void *op_state;
    int64_t stuck_since_ns; /* in an op that began unobserved */

    struct thread *next, *previous; /* under registry_lock */
    _Atomic bool ended_elsewhere;

    /* Only the thread itself touches the rest. */
    uint32_t tid, refused_pushes, spans;
    uint64_t last_id; /* which only rises */
    struct thread_clock clock;
    struct name_cache op_names;
    struct op_ids op_ids;
};

/* Whether what its thread does now is for this annotation of the job's. */
static inline bool is_running(const struct open_span *span)
{
    const struct ks_record *record = &span->entry.record;
    return record->kind == KS_TURN ||
           (record->kind == KS_ANNOTATION && !(record->flags & (KS_DETACHED | KS_LIBRARY)));
}

/* Taken twice per op, where a mutex costs several times as much. */
static inline void spin_lock(_Atomic bool *locked)
{
    for (int tries = 0; atomic_exchange_explicit(locked, true, memory_order_acquire);)
        if (++tries > 1000)
            nanosleep(&(struct timespec){0, 1000}, NULL);
}

static inline void spin_unlock(_Atomic bool *locked)
{
    atomic_store_explicit(locked, false, memory_order_release);
}

static inline void lock(struct thread *thread) { spin_lock(&thread->locked); }
static inline void unlock(struct thread *thread) { spin_unlock(&thread->locked); }

extern pthread_mutex_t registry_lock;
/* Heads the list of threads, and holds the spans that belong to none. */
extern struct thread detached;

/* NULL before this thread's first span. */
struct thread *thread_if_known(void);
/* NULL only if memory is used up. */
struct thread *thread_of_caller(void);
uint64_t thread_next_id(struct thread *thread);
void thread_push_name(struct thread *thread, struct queue *into);
/* Call when turns have been begun. Now and then that is timed, and stands for the rest. */
void thread_bill_turns(struct thread *thread, int64_t began_ns);
/* These two need the thread's lock. The first gives a place for one more open span, or NULL. */
struct open_span *thread_grow(struct thread *thread);
void thread_close_at(struct thread *thread, size_t at, int64_t end_ns);
