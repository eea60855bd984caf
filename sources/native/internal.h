/* Shared between the collector's files.
 *
 * Lock order: CUPTI's own lock or the thread registry, then one thread, then any one of the
 * shared queue and the texts, then the chunk pool. CUPTI's callbacks run under its lock, so no
 * CUPTI function that can take it is called while one of these is held.
 */
#ifndef KS_INTERNAL_H
#define KS_INTERNAL_H

#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "collector.h"

#define MILLISECOND 1000000LL
#define SECOND 1000000000LL
#define COUNT(array) (sizeof(array) / sizeof *(array))

static inline int64_t clock_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

/* CUPTI's default clock. Registering another would corrupt the times of a later profiler. */
static inline int64_t wall_ns(void) { return clock_ns(CLOCK_REALTIME); }
static inline int64_t steady_ns(void) { return clock_ns(CLOCK_MONOTONIC); }

/* text.c */

struct text {
    uint32_t id;            /* 0 when the table was full: then counted, and sent with each use */
    uint32_t sent_to;       /* the connection that knows it; only the shipper touches this */
    _Atomic uint32_t users; /* only when id is 0 */
    uint32_t hash, size, type;
    char bytes[];
};

/* Returns NULL when memory is used up. Release the result with text_release. */
struct text *text_of(enum ks_text_type type, const void *bytes, size_t size, bool precious);
struct text *text_of_string(enum ks_text_type type, const char *string, bool precious);
/* For names that mostly come again at the same address. One thread at a time may use a cache. */
struct name_cache {
    struct text *texts[512];
};
struct text *text_of_name(enum ks_text_type type, const char *name, struct name_cache *cache);
struct text *text_share(struct text *text);
void text_release(struct text *text);
void text_forget_after_fork(void);

/* queue.c */

struct entry {
    struct ks_record record;
    struct text *name, *detail;
};

struct chunk {
    struct chunk *next;
    size_t used;
    struct entry entries[227]; /* 16 KiB in all */
};

struct queue {
    struct chunk *first, *last;
};

extern _Atomic uint64_t dropped[KS_DROP_REASONS];

/* Takes over the entry's texts. Past the memory limit it drops and counts, unless `needed`.
 * Returns the queued copy, or NULL. */
struct entry *queue_push(struct queue *queue, const struct entry *entry, bool needed);
void queue_append(struct queue *queue, struct queue *emptied);
void queue_share(struct queue *emptied);
void queue_take_shared(struct queue *into);
/* Call once for each frame. */
bool queue_is_crowded(void);
void queue_set_limit(uint32_t megabytes);
void queue_forget_after_fork(void);
void entry_release(const struct entry *entry);
void entry_drop(const struct entry *entry, enum ks_drop reason);
struct chunk *chunk_recycle(struct chunk *chunk); /* returns the next one */

/* op_ids.c */

struct op_ids {
    size_t count;
    uint64_t ids[256];
};

void op_ids_push(struct op_ids *stack, uint64_t id);
void op_ids_remove(struct op_ids *stack, uint64_t id);

/* spans.c */

/* For NVTX, whose pop closes the calling thread's latest push. Both return the nesting level. */
int spans_push(uintptr_t key, const char *name, const char *json);
int spans_pop(uintptr_t key);
void spans_collect(struct queue *into, uint32_t connection);
void spans_forget_after_fork(void);

/* cupti.c, cupti_buffers.c and cupti_records.c */

void cupti_attach_if_cuda_runs(void);
bool cupti_is_on(void);
bool cupti_was_on(void);
bool cupti_push_id(uint64_t id);
void cupti_pop_id(void);
void cupti_disown_ids(void);
void cupti_flush_and_wait(bool last);
bool cupti_has_applied(uint32_t serial);
void cupti_forget_after_fork(void);
void buffers_progress(uint32_t *done, int64_t *oldest_ns);

/* link.c */

bool link_connect(void);
void link_close(void);
bool link_send(const void *bytes, size_t size);
bool link_receive(struct ks_settings *settings);
/* When the agent last took bytes, or 0 while there is none. */
int64_t link_progress_ns(void);
void link_set_path(const char *path);
void link_forget_after_fork(void);

/* facts.c */

void facts_describe_process(void);
bool facts_send(uint32_t connection);
void facts_forget_after_fork(void);

/* frames.c */

/* Empties the queue into frames. Returns false if the agent went away. */
bool frames_send(struct queue *queue, struct ks_shipment last, uint32_t connection);

/* worker.c: a thread that does one job every period, and at once when asked */

struct worker {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    uint64_t asked, done;
    bool running;
    int64_t period_ns;
    const char *name;
    void (*job)(void);
};

void worker_start(struct worker *worker, const char *name, int64_t period_ns, void (*job)(void));
/* Returns a ticket for a round that begins after this call. */
uint64_t worker_ask(struct worker *worker);
bool worker_wait(struct worker *worker, uint64_t ticket, int64_t timeout_ns);
#define WORKER_INIT {.lock = PTHREAD_MUTEX_INITIALIZER}

/* collector.c */

extern _Atomic uint32_t collect_mask, settings_serial;

static inline bool collecting(uint32_t bits)
{
    return atomic_load_explicit(&collect_mask, memory_order_relaxed) & bits;
}

void ship_soon(void);
void resume_after_fork(void);
void stop_at_exit(void);

#endif
