#include "spans.h"
#include "goodbye.h"
#include "sampler.h"
#include "state.h"
#include "turns.h"

#include <sys/prctl.h>

#define MAX_OPEN 4096
#define IDS_AT_ONCE 64
#define TIMED_EVERY 61        /* a prime, so that it keeps in step with no loop of the job */
#define LONGEST_TIMED_NS 3000 /* or the thread was interrupted */
/* A whole span takes this many times as long as its beginning. Python adds to a collection's. */
#define SPAN_FACTOR 3
#define GC_FACTOR 18

void (*_Atomic spans_on_new_thread)(void);

pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
struct thread detached;
static _Thread_local struct thread *current;
static _Thread_local uintptr_t rehearsed; /* the key of an open span that is not recorded */
static pthread_key_t exit_key;
static _Atomic uint64_t ids_taken;
static _Atomic uint64_t timed_ns, timed_ops;
static _Atomic int64_t spans_ns;
int64_t ks_python_ns;
static int64_t told_python_ns;

struct open_span *thread_grow(struct thread *thread)
{
    if (thread->depth == thread->capacity) {
        size_t capacity = thread->capacity ? 2 * thread->capacity : 16;
        void *open =
            capacity <= MAX_OPEN ? realloc(thread->open, capacity * sizeof *thread->open) : NULL;
        if (!open)
            return NULL;
        thread->open = open;
        thread->capacity = capacity;
    }
    return &thread->open[thread->depth++];
}

void thread_close_at(struct thread *thread, size_t at, int64_t end_ns)
{
    struct open_span *span = &thread->open[at];
    if (span->followed)
        end_ns = turns_note_close(span, end_ns);
    struct entry *closed =
        span->entry.record.kind ? queue_push(&thread->closed, &span->entry, false) : NULL;
    if (closed) /* the wall clock can step back */
        closed->record.end_ns = end_ns > closed->record.start_ns ? end_ns : closed->record.start_ns;
    if (at < --thread->depth)
        memmove(span, span + 1, (thread->depth - at) * sizeof *span);
}

/* Closes the latest span with this key. Returns its id, or 0 if there is none. */
static inline uint64_t close_key(struct thread *thread, uintptr_t key, int64_t end_ns)
{
    uint64_t id = 0;
    bool ends_step = false;
    lock(thread);
    for (size_t at = thread->depth; at-- && !id;) {
        if (thread->open[at].key == key) {
            if (thread->open[at].pushed && thread->open[at].followed)
                at = turns_own_push(thread, at);
            const struct entry *entry = &thread->open[at].entry;
            bool is_followed = thread->open[at].followed;
            id = entry->record.id;
            ends_step = entry->record.kind != KS_CPU_OP && sampler_ends_step(entry->name);
            thread_close_at(thread, at, end_ns);
            if (is_followed)
                turns_close_ended(thread);
        }
    }
    unlock(thread);
    if (ends_step)
        sampler_begin_step();
    return id;
}

void thread_push_name(struct thread *thread, struct queue *into)
{
    struct ks_record record = {.kind = KS_THREAD_NAME, .tid = thread->tid, .id = thread->handle};
    queue_push(into, &(struct entry){record, text_share(thread->name), NULL}, false);
}

static void on_thread_exit(void *pointer)
{
    struct thread *thread = pointer;
    pthread_mutex_lock(&registry_lock);
    thread->previous->next = thread->next;
    if (thread->next)
        thread->next->previous = thread->previous;
    lock(&detached);
    while (thread->depth) {
        bool is_pushed = thread->open[thread->depth - 1].pushed;
        struct open_span *heir = is_pushed ? NULL : thread_grow(&detached);
        if (heir)
            *heir = thread->open[--thread->depth];
        else
            thread_close_at(thread, thread->depth - 1, clock_read(&thread->clock));
    }
    if (thread->closed.first)
        thread_push_name(thread, &thread->closed);
    bool has_records = thread->closed.first;
    queue_append(&detached.closed, &thread->closed);
    unlock(&detached);
    pthread_mutex_unlock(&registry_lock);
    if (has_records)
        goodbye_note_record();
    text_release(thread->name);
    free(thread->open);
    free(thread);
    current = NULL;
}

static void create_exit_key(void) { pthread_key_create(&exit_key, on_thread_exit); }

static struct thread *register_thread(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct thread *thread = calloc(1, sizeof *thread);
    if (!thread)
        return NULL;
    if (spans_on_new_thread)
        spans_on_new_thread();
    char name[17] = "";
    prctl(PR_GET_NAME, name);
    thread->name = text_of_string(KS_TEXT_PLAIN, name, false);
    thread->tid = (uint32_t)syscall(SYS_gettid);
    thread->handle = pthread_self();
    pthread_once(&once, create_exit_key);
    pthread_setspecific(exit_key, thread);
    pthread_mutex_lock(&registry_lock);
    thread->previous = &detached;
    if ((thread->next = detached.next))
        thread->next->previous = thread;
    detached.next = thread;
    pthread_mutex_unlock(&registry_lock);
    return current = thread;
}

static inline struct thread *this_thread(void)
{
    struct thread *thread = current;
    return thread ? thread : register_thread();
}

struct thread *thread_of_caller(void) { return this_thread(); }
struct thread *thread_if_known(void) { return current; }

static void remove_ids_ended_elsewhere(struct thread *thread)
{
    thread->ended_elsewhere = false;
    for (size_t left = thread->op_ids.count; left--;) {
        bool is_open = false;
        lock(thread);
        for (size_t at = 0; at < thread->depth; at++)
            is_open |= thread->open[at].entry.record.id == thread->op_ids.ids[left];
        unlock(thread);
        if (!is_open)
            op_ids_remove(&thread->op_ids, thread->op_ids.ids[left]);
    }
}

uint64_t thread_next_id(struct thread *thread)
{
    if (thread->last_id % IDS_AT_ONCE == 0)
        thread->last_id = atomic_fetch_add(&ids_taken, IDS_AT_ONCE);
    return ++thread->last_id;
}

/* Autograd runs a node's hooks, DDP's all-reduce among them, in a wrapper op around the node. */
static void mark_wrapper(struct entry *around, uint32_t origin)
{
    static const char wrapper[] = "autograd::engine::";
    if (around->name && !strncmp(around->name->bytes, wrapper, sizeof wrapper - 1))
        around->record.origin = origin;
}

/* Returns the span's id, or 0 if it could not be opened. A span of kind 0 only holds a place. */
static uint64_t begin(struct thread *thread, const struct ks_span *span, bool pushed)
{
    struct thread *holder = span->flags & KS_DETACHED ? &detached : thread;
    bool is_op = span->kind == KS_CPU_OP;
    struct text *name = is_op ? text_of_name(KS_TEXT_PLAIN, span->name, &thread->op_names)
                              : text_of_string(KS_TEXT_PLAIN, span->name, false);
    struct text *detail = span->json ? text_of_string(KS_TEXT_JSON, span->json, false) : NULL;
    bool has_texts = name && (detail || !span->json);
    uint64_t id = thread_next_id(thread);

    lock(holder);
    struct open_span *around = holder->depth ? &holder->open[holder->depth - 1] : NULL;
    /* While the observer swaps one callback for another, both see the same op. */
    bool is_repeat = is_op && around && around->key == span->key;
    if (around && span->origin)
        mark_wrapper(&around->entry, span->origin);
    struct open_span *open = (has_texts || pushed) && !is_repeat ? thread_grow(holder) : NULL;
    if (open) {
        /* Stamped under the lock, so that a span is never older than a watermark that missed it. */
        open->entry.record = (struct ks_record){clock_read(&thread->clock),
                                                0,
                                                id,
                                                span->sequence,
                                                0,
                                                0,
                                                thread->tid,
                                                span->origin,
                                                -1,
                                                has_texts ? span->kind : 0,
                                                span->flags,
                                                0};
        open->entry.name = name;
        open->entry.detail = detail;
        open->key = span->key;
        open->pushed = pushed;
        open->followed = 0;
    }
    unlock(holder);
    goodbye_note_record();

    if (!open || !has_texts || !span->kind) {
        entry_release(&(struct entry){.name = name, .detail = detail});
        if (span->kind && !is_repeat)
            dropped[has_texts ? KS_DROP_DEPTH : KS_DROP_MEMORY]++;
    }
    return open ? id : 0;
}

static inline void tidy_ids(struct thread *thread)
{
    if (atomic_load_explicit(&thread->ended_elsewhere, memory_order_relaxed))
        remove_ids_ended_elsewhere(thread);
}

/* The agent works out our cost from this. It is timed here, with the job's own cache misses. */
static uint64_t begin_timed(struct thread *thread, const struct ks_span *span)
{
    int64_t before_ns = clock_read(&thread->clock);
    uint64_t id = begin(thread, span, false);
    uint64_t took_ns = (uint64_t)(clock_read(&thread->clock) - before_ns);
    if (took_ns < LONGEST_TIMED_NS) {
        timed_ns += took_ns;
        timed_ops++;
    }
    return id;
}

static void bill(struct thread *thread, int64_t began_ns, int factor)
{
    int64_t took_ns = clock_read(&thread->clock) - began_ns;
    if (took_ns > 0 && took_ns < LONGEST_TIMED_NS)
        spans_ns += took_ns * TIMED_EVERY * factor;
}

void thread_bill_turns(struct thread *thread, int64_t began_ns)
{
    if (++thread->spans % TIMED_EVERY == 0)
        bill(thread, began_ns, SPAN_FACTOR);
}

/* For what is no op. Now and then one is timed, and stands for those that were not. */
static uint64_t begin_billed(struct thread *thread, const struct ks_span *span, bool pushed)
{
    if (++thread->spans % TIMED_EVERY)
        return begin(thread, span, pushed);
    int64_t before_ns = clock_read(&thread->clock);
    uint64_t id = begin(thread, span, pushed);
    bill(thread, before_ns, span->kind == KS_PYTHON_GC ? GC_FACTOR : SPAN_FACTOR);
    return id;
}

int ks_begin(const struct ks_span *span)
{
    struct thread *thread;
    /* A collective's metadata is never left to chance. */
    _Atomic uint32_t *mask = span->flags & KS_COLLECTIVE ? &collect_mask : &span_mask;
    if (!(atomic_load_explicit(mask, memory_order_acquire) & KS_BIT(span->kind)) ||
        !(thread = this_thread()))
        return 0;
    tidy_ids(thread);
    if (span->kind != KS_CPU_OP)
        return begin_billed(thread, span, false) != 0;
    if (!atomic_load_explicit(&has_begun_op, memory_order_relaxed))
        has_begun_op = true;
    uint64_t id =
        thread->last_id % TIMED_EVERY ? begin(thread, span, false) : begin_timed(thread, span);
    if (id && !(span->flags & KS_DETACHED))
        op_ids_push(&thread->op_ids, id);
    return id != 0;
}

bool spans_end(uintptr_t key)
{
    struct thread *thread = current;
    int64_t end_ns = thread ? clock_read(&thread->clock) : wall_ns();
    uint64_t id = thread ? close_key(thread, key, end_ns) : 0;
    if (id) {
        op_ids_remove(&thread->op_ids, id);
        tidy_ids(thread);
        goodbye_note_record();
        return true;
    }
    pthread_mutex_lock(&registry_lock);
    for (thread = &detached; thread && !close_key(thread, key, end_ns);)
        thread = thread->next;
    if (thread)
        thread->ended_elsewhere = true;
    pthread_mutex_unlock(&registry_lock);
    if (current) { /* which has had the last turn of a generator that began elsewhere */
        lock(current);
        turns_close_ended(current);
        unlock(current);
    }
    goodbye_note_record();
    return thread;
}

void ks_end(uintptr_t key)
{
    if (key != rehearsed)
        spans_end(key);
    else
        rehearsed = 0;
}

static bool is_rehearsal(const char *name) { return !strcmp(name, KS_REHEARSAL); }

int ks_annotate(const char *name, const char *json)
{
    if (is_rehearsal(name)) {
        rehearsed = (uintptr_t)name;
        return 1;
    }
    return ks_begin(&(struct ks_span){(uintptr_t)name, name, json, -1, 0, KS_ANNOTATION, 0});
}

static void point(uint8_t kind, const char *name, const char *json)
{
    static const int key;
    struct thread *thread = this_thread();
    struct ks_span span = {(uintptr_t)&key, name, json, -1, 0, kind, 0};
    if (thread && begin_billed(thread, &span, false))
        close_key(thread, span.key, 0); /* where it began */
    goodbye_note_record();
}

void ks_point(int kind, const char *name, const char *json)
{
    if (collecting(KS_BIT(kind)) && !is_rehearsal(name))
        point((uint8_t)kind, name, json);
}

void ks_step(const char *json)
{
    if (collecting(KS_ANY_KIND))
        point(KS_INSTANT, "kinestream.step", json);
}

void ks_model_step(const char *json)
{
    if (collecting(KS_ANY_KIND))
        point(KS_INSTANT, "kinestream.model_step", json);
}

/* Of this thread's open annotations, the innermost with this key, or else with this prefix. */
static bool describe(uintptr_t key, const char *prefix, const char *json)
{
    struct thread *thread = current;
    if (!thread)
        return false;
    struct text *detail = json ? text_of_string(KS_TEXT_JSON, json, false) : NULL;
    bool is_found = false;
    lock(thread);
    for (size_t at = thread->depth; at-- && !is_found;) {
        struct entry *entry = &thread->open[at].entry;
        is_found = entry->record.kind == KS_ANNOTATION &&
                   (key ? thread->open[at].key == key
                        : !(entry->record.flags & KS_DETACHED) &&
                              !strncmp(entry->name->bytes, prefix, strlen(prefix)));
        if (is_found && detail) {
            struct text *before = entry->detail;
            entry->detail = detail;
            detail = before;
        }
    }
    unlock(thread);
    text_release(detail);
    return is_found;
}

int ks_describe_innermost(const char *prefix, const char *json)
{
    return describe(0, prefix, json);
}

void ks_describe_wait(uintptr_t key, const char *json)
{
    if (collecting(KS_STACKS))
        describe(key, "", json);
}

void spans_note_collection(bool has_begun)
{
    static const int key;
    if (has_begun)
        ks_begin(&(struct ks_span){(uintptr_t)&key, "Python GC", NULL, -1, 0, KS_PYTHON_GC, 0});
    else if (current)
        close_key(current, (uintptr_t)&key, clock_read(&current->clock));
    goodbye_note_record();
}

void ks_name_thread(const char *name)
{
    struct thread *thread = this_thread();
    if (!thread)
        return;
    struct text *text = text_of_string(KS_TEXT_PLAIN, name, false);
    lock(thread);
    text_release(thread->name);
    thread->name = text;
    thread->named_to = 0;
    unlock(thread);
}

void ks_watch_thread(int (*is_in_op)(const void *state), const void *state)
{
    struct thread *thread = this_thread();
    if (!thread)
        return;
    lock(thread);
    thread->is_in_op = is_in_op;
    thread->op_state = state;
    unlock(thread);
}

static int level_of(struct thread *thread, uintptr_t key)
{
    int level = (int)thread->refused_pushes;
    lock(thread);
    for (size_t at = 0; at < thread->depth; at++)
        level += thread->open[at].key == key;
    unlock(thread);
    return level;
}

int spans_push(uintptr_t key, const char *name, const char *json, uint8_t flags)
{
    struct thread *thread = this_thread();
    if (!thread)
        return -1;
    int level = level_of(thread, key);
    /* An unrecorded push still needs its place, or its pop would close the span around it. */
    struct ks_span span = {key, name, json, -1, 0, KS_ANNOTATION, flags},
                   place = {key, "", NULL, -1, 0, 0, 0};
    if (!begin_billed(thread, name && collecting(KS_BIT(KS_ANNOTATION)) ? &span : &place, true))
        thread->refused_pushes++;
    return level;
}

int spans_pop(uintptr_t key)
{
    struct thread *thread = current;
    if (thread && thread->refused_pushes)
        thread->refused_pushes--;
    else if (!thread || !close_key(thread, key, clock_read(&thread->clock)))
        return -1;
    goodbye_note_record();
    return level_of(thread, key);
}

void spans_collect_timing(struct queue *into)
{
    struct entry entry = {.record = {.kind = KS_TIMING, .id = atomic_exchange(&timed_ops, 0)}};
    entry.record.value = (int64_t)atomic_exchange(&timed_ns, 0);
    int64_t python_ns = __atomic_load_n(&ks_python_ns, __ATOMIC_RELAXED);
    entry.record.start_ns = atomic_exchange(&spans_ns, 0) + python_ns - told_python_ns;
    told_python_ns = python_ns;
    if (entry.record.id || entry.record.start_ns)
        queue_push(into, &entry, true);
}

/* Spans that were open at the fork are the parent's to report. */
void spans_forget_after_fork(void)
{
    registry_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    detached = (struct thread){0};
    turns_forget_after_fork();
    told_python_ns = ks_python_ns;
    spans_ns = 0;
    if (current)
        pthread_setspecific(exit_key, NULL);
    current = NULL;
}
