/* CPU spans: what each thread has open, and the op ids that CUPTI sees. */
#include "internal.h"

#include <sys/prctl.h>
#include <sys/syscall.h>

#define MAX_OPEN 4096
#define MAX_IDS 256

struct open_span {
    struct entry entry; /* of kind 0 for an NVTX push made while paused */
    uintptr_t key;
    bool pushed; /* by NVTX, so only its own thread can end it */
};

struct thread {
    /* Contended only for the moment in which the shipper, or a thread that ends one of these
     * spans, looks in. */
    pthread_mutex_t lock;
    struct open_span *open;
    size_t depth, capacity;
    struct queue closed;
    struct text *name;
    uint32_t named_to; /* the connection that knows the name */

    struct thread *next, *previous; /* under registry_lock */
    _Atomic bool ended_elsewhere;

    /* Only the thread itself touches the rest. */
    uint32_t tid, refused_pushes;
    size_t id_count;
    uint64_t ids[MAX_IDS]; /* mirrors CUPTI's stack, which can only pop its top */
};

static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
/* Heads the list of threads, and holds the spans that belong to none. */
static struct thread detached = {.lock = PTHREAD_MUTEX_INITIALIZER};
static _Thread_local struct thread *current;
static pthread_key_t exit_key;
static _Atomic uint64_t last_id;

static bool hold(struct thread *thread, const struct open_span *span)
{
    if (thread->depth == thread->capacity) {
        size_t capacity = thread->capacity ? 2 * thread->capacity : 16;
        void *open = capacity <= MAX_OPEN ? realloc(thread->open, capacity * sizeof *span) : NULL;
        if (!open) {
            if (span->entry.record.kind)
                entry_drop(&span->entry, KS_DROP_DEPTH);
            return false;
        }
        thread->open = open;
        thread->capacity = capacity;
    }
    thread->open[thread->depth++] = *span;
    return true;
}

static void close_at(struct thread *thread, size_t at, int64_t end_ns)
{
    struct open_span *span = &thread->open[at];
    /* The wall clock can step back. */
    span->entry.record.end_ns =
        end_ns > span->entry.record.start_ns ? end_ns : span->entry.record.start_ns;
    if (span->entry.record.kind)
        queue_push(&thread->closed, &span->entry, false);
    if (at < --thread->depth)
        memmove(span, span + 1, (thread->depth - at) * sizeof *span);
}

/* Closes the latest span with this key. Returns its id, or 0 if there is none. */
static uint64_t close_key(struct thread *thread, uintptr_t key, int64_t end_ns)
{
    uint64_t id = 0;
    pthread_mutex_lock(&thread->lock);
    for (size_t at = thread->depth; at-- && !id;) {
        if (thread->open[at].key == key) {
            id = thread->open[at].entry.record.id;
            close_at(thread, at, end_ns);
        }
    }
    pthread_mutex_unlock(&thread->lock);
    return id;
}

static void push_name(struct thread *thread, struct queue *into)
{
    struct entry entry = {{.kind = KS_THREAD_NAME, .tid = thread->tid}, text_share(thread->name), 0};
    queue_push(into, &entry, false);
}

static void on_thread_exit(void *pointer)
{
    struct thread *thread = pointer;
    pthread_mutex_lock(&registry_lock);
    thread->previous->next = thread->next;
    if (thread->next)
        thread->next->previous = thread->previous;
    pthread_mutex_lock(&detached.lock);
    while (thread->depth) {
        if (thread->open[thread->depth - 1].pushed)
            close_at(thread, thread->depth - 1, wall_ns());
        else
            hold(&detached, &thread->open[--thread->depth]);
    }
    if (thread->closed.first)
        push_name(thread, &thread->closed);
    queue_append(&detached.closed, &thread->closed);
    pthread_mutex_unlock(&detached.lock);
    pthread_mutex_unlock(&registry_lock);
    text_release(thread->name);
    free(thread->open);
    free(thread);
    current = NULL;
}

static void create_exit_key(void) { pthread_key_create(&exit_key, on_thread_exit); }

static struct thread *this_thread(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct thread *thread = current;
    if (thread || !(thread = calloc(1, sizeof *thread)))
        return thread;
    resume_after_fork();
    char name[17] = "";
    prctl(PR_GET_NAME, name);
    thread->name = text_of_string(KS_TEXT_PLAIN, name, false);
    thread->tid = (uint32_t)syscall(SYS_gettid);
    pthread_mutex_init(&thread->lock, NULL);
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

static void push_id(struct thread *thread, uint64_t id)
{
    if (thread->id_count < MAX_IDS && cupti_push_id(id))
        thread->ids[thread->id_count++] = id;
}

/* Goes by what was pushed and not by the settings, so a switch in mid-op leaves no id behind. */
static void remove_id(struct thread *thread, uint64_t id)
{
    size_t count = thread->id_count, at = count;
    while (at && thread->ids[at - 1] != id)
        at--;
    if (!at)
        return;
    for (; thread->id_count >= at; thread->id_count--)
        cupti_pop_id();
    for (; at < count; at++)
        push_id(thread, thread->ids[at]);
}

static void remove_ids_ended_elsewhere(struct thread *thread)
{
    if (!atomic_load_explicit(&thread->ended_elsewhere, memory_order_relaxed))
        return;
    thread->ended_elsewhere = false;
    for (size_t left = thread->id_count; left--;) {
        bool is_open = false;
        pthread_mutex_lock(&thread->lock);
        for (size_t at = 0; at < thread->depth; at++)
            is_open |= thread->open[at].entry.record.id == thread->ids[left];
        pthread_mutex_unlock(&thread->lock);
        if (!is_open)
            remove_id(thread, thread->ids[left]);
    }
}

static bool describe(struct entry *entry, const struct ks_span *span, const struct thread *thread)
{
    *entry = (struct entry){
        .record = {.id = ++last_id, .value = span->sequence, .tid = thread->tid, .device = -1,
                   .origin = span->origin, .kind = span->kind, .flags = span->flags},
        .name = text_of_string(KS_TEXT_PLAIN, span->name, span->kind == KS_CPU_OP),
        .detail = span->json ? text_of_string(KS_TEXT_JSON, span->json, false) : NULL,
    };
    if (entry->name && (entry->detail || !span->json))
        return true;
    entry_drop(entry, KS_DROP_MEMORY);
    return false;
}

/* Autograd runs a node's hooks, DDP's all-reduce among them, in a wrapper op around the node. */
static void mark_wrapper(struct entry *around, uint32_t origin)
{
    static const char wrapper[] = "autograd::engine::";
    if (around->name && !strncmp(around->name->bytes, wrapper, sizeof wrapper - 1))
        around->record.origin = origin;
}

static bool begin(struct thread *holder, struct open_span *span)
{
    pthread_mutex_lock(&holder->lock);
    struct open_span *around = holder->depth ? &holder->open[holder->depth - 1] : NULL;
    /* While the observer swaps one callback for another, both see the same op. */
    bool is_new = span->pushed || span->entry.record.kind != KS_CPU_OP || !around ||
                  around->key != span->key;
    if (around && span->entry.record.origin)
        mark_wrapper(&around->entry, span->entry.record.origin);
    /* Stamped under the lock, so that a span is never older than a watermark that missed it. */
    span->entry.record.start_ns = wall_ns();
    bool held = is_new && hold(holder, span);
    pthread_mutex_unlock(&holder->lock);
    if (!is_new)
        entry_release(&span->entry);
    return held;
}

int ks_begin(const struct ks_span *span)
{
    struct thread *thread;
    struct open_span open = {.key = span->key};
    if (!collecting(KS_BIT(span->kind)) || !(thread = this_thread()) ||
        !describe(&open.entry, span, thread))
        return 0;
    if (span->flags & KS_DETACHED)
        return begin(&detached, &open);
    remove_ids_ended_elsewhere(thread);
    if (!begin(thread, &open))
        return 0;
    if (span->kind == KS_CPU_OP)
        push_id(thread, open.entry.record.id);
    return 1;
}

void ks_end(uintptr_t key)
{
    int64_t end_ns = wall_ns();
    struct thread *thread = current;
    uint64_t id = thread ? close_key(thread, key, end_ns) : 0;
    if (id) {
        remove_id(thread, id);
        remove_ids_ended_elsewhere(thread);
        return;
    }
    pthread_mutex_lock(&registry_lock);
    for (thread = &detached; thread && !close_key(thread, key, end_ns);)
        thread = thread->next;
    if (thread)
        thread->ended_elsewhere = true;
    pthread_mutex_unlock(&registry_lock);
}

int ks_annotate(uintptr_t key, const char *name, const char *json)
{
    return ks_begin(&(struct ks_span){key, name, json, -1, 0, KS_ANNOTATION, 0});
}

void ks_point(int kind, const char *name, const char *json)
{
    struct thread *thread;
    struct entry entry;
    if (!collecting(KS_BIT(kind)) || !(thread = this_thread()) ||
        !describe(&entry, &(struct ks_span){0, name, json, -1, 0, (uint8_t)kind, 0}, thread))
        return;
    pthread_mutex_lock(&thread->lock);
    entry.record.start_ns = entry.record.end_ns = wall_ns();
    queue_push(&thread->closed, &entry, false);
    pthread_mutex_unlock(&thread->lock);
}

void ks_python_gc(const wchar_t *phase, void *info)
{
    static const char key;
    (void)info;
    if (!wcscmp(phase, L"start"))
        ks_begin(&(struct ks_span){(uintptr_t)&key, "Python GC", NULL, -1, 0, KS_PYTHON_GC, 0});
    else if (current)
        close_key(current, (uintptr_t)&key, wall_ns());
}

void ks_name_thread(const char *name)
{
    struct thread *thread = this_thread();
    if (!thread)
        return;
    struct text *text = text_of_string(KS_TEXT_PLAIN, name, false);
    pthread_mutex_lock(&thread->lock);
    text_release(thread->name);
    thread->name = text;
    thread->named_to = 0;
    pthread_mutex_unlock(&thread->lock);
}

static int level_of(struct thread *thread, uintptr_t key)
{
    int level = (int)thread->refused_pushes;
    pthread_mutex_lock(&thread->lock);
    for (size_t at = 0; at < thread->depth; at++)
        level += thread->open[at].key == key;
    pthread_mutex_unlock(&thread->lock);
    return level;
}

int spans_push(uintptr_t key, const char *name, const char *json)
{
    struct thread *thread = this_thread();
    if (!thread)
        return -1;
    int level = level_of(thread, key);
    struct open_span open = {.key = key, .pushed = true};
    /* An unrecorded push still needs its place, or its pop would close the span around it. */
    if (!collecting(KS_BIT(KS_ANNOTATION)) ||
        !describe(&open.entry, &(struct ks_span){key, name, json, -1, 0, KS_ANNOTATION, 0}, thread))
        open.entry = (struct entry){.record.id = UINT64_MAX};
    if (!begin(thread, &open))
        thread->refused_pushes++;
    return level;
}

int spans_pop(uintptr_t key)
{
    struct thread *thread = current;
    if (thread && thread->refused_pushes)
        thread->refused_pushes--;
    else if (!thread || !close_key(thread, key, wall_ns()))
        return -1;
    return level_of(thread, key);
}

void spans_collect(struct queue *into, uint32_t connection)
{
    pthread_mutex_lock(&registry_lock);
    for (struct thread *thread = &detached; thread; thread = thread->next) {
        pthread_mutex_lock(&thread->lock);
        if (thread->name && thread->named_to != connection) {
            push_name(thread, into);
            thread->named_to = connection;
        }
        for (size_t at = 0; at < thread->depth; at++) {
            struct entry entry = thread->open[at].entry;
            if (!entry.record.kind)
                continue;
            entry.record.flags |= KS_OPEN;
            text_share(entry.name);
            text_share(entry.detail);
            queue_push(into, &entry, true);
        }
        struct queue closed = thread->closed;
        thread->closed = (struct queue){0};
        pthread_mutex_unlock(&thread->lock);
        queue_append(into, &closed);
    }
    pthread_mutex_unlock(&registry_lock);
}

/* Spans that were open at the fork are the parent's to report. */
void spans_forget_after_fork(void)
{
    registry_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    detached = (struct thread){.lock = PTHREAD_MUTEX_INITIALIZER};
    if (current)
        pthread_setspecific(exit_key, NULL);
    current = NULL;
}
