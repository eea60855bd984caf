/* Follows an annotation through the turns of its task or generator, and into executors' threads.
 *
 * A turn is a time in which a thread works for an annotation. One that is still open when its task
 * or generator pauses becomes KS_DETACHED, and from then on only its turns enclose anything.
 *
 * Python holds annotations as a chain: a string with a handle for each, the outermost first. The
 * handle of one that has ended leads nowhere, so a chain can be kept for any time.
 */
#include "turns.h"
#include "goodbye.h"
#include "state.h"

#include <inttypes.h>
#include <stdio.h>

#define MOST_FOLLOWED 16384
#define LONGEST_CHAIN 16 /* the innermost */
#define HANDLE_BYTES 16  /* a letter for every four bits: the place, and the end of the id */
#define MOST_LEVELS 8

struct followed {
    uint64_t id; /* 0 while the place is free */
    uintptr_t key;
    struct text *name;
    int64_t ended_ns;
    int64_t queued_ns, served_ns; /* the second is when an executor last worked for it */
    int64_t suspended_ns, suspended_since_ns;
    uint32_t turns, handed_over; /* that are open */
    uint16_t next_free;
};

/* The lock comes after a thread's. Place 0 stands for none. */
static _Atomic bool table_locked;
static struct followed table[MOST_FOLLOWED];
static uint16_t places_used, first_free;

/* For each ks_enter that has not been left, the thread's last id before it. */
static _Thread_local uint64_t floors[MOST_LEVELS];
static _Thread_local size_t levels;
static _Thread_local char chain_text[LONGEST_CHAIN * HANDLE_BYTES + 1];

static uint64_t handle_of(uint16_t place) { return table[place].id << 16 | place; }

static void free_if_unused(uint16_t place)
{
    if (!table[place].ended_ns || table[place].turns)
        return;
    text_release(table[place].name);
    table[place] = (struct followed){.next_free = first_free};
    first_free = place;
}

/* Returns 0 if there is no room. The annotation then owns less, and nothing that is another's. */
static uint16_t follow(struct open_span *span)
{
    if (span->followed || (!first_free && places_used + 1 == MOST_FOLLOWED))
        return span->followed;
    uint16_t place = first_free ? first_free : ++places_used;
    first_free = first_free ? table[place].next_free : 0;
    table[place] = (struct followed){
        .id = span->entry.record.id, .key = span->key, .name = text_share(span->entry.name)};
    return span->followed = place;
}

/* The place that the handle at the start of `chain` leads to, or 0. */
static uint16_t place_in(const char *chain)
{
    uint64_t handle = 0;
    for (int at = 0; at < HANDLE_BYTES; at++)
        handle = handle << 4 | (uint64_t)(chain[at] - 'a');
    uint16_t place = (uint16_t)handle;
    return place <= places_used && handle_of(place) == handle && !table[place].ended_ns ? place : 0;
}

/* Of what the thread is running from `first` on. NULL if that is nothing. */
static const char *chain_from(struct thread *thread, size_t first)
{
    char *start = chain_text + sizeof chain_text - 1;
    spin_lock(&table_locked);
    for (size_t at = thread->depth; at-- > first && start > chain_text;) {
        uint16_t place = is_running(&thread->open[at]) ? follow(&thread->open[at]) : 0;
        if (!place || table[place].ended_ns)
            continue;
        uint64_t handle = handle_of(place);
        for (int left = HANDLE_BYTES; left--; handle >>= 4)
            *--start = (char)('a' + (handle & 15));
    }
    spin_unlock(&table_locked);
    return *start ? start : NULL;
}

static struct entry turn_of(uint64_t id, struct text *name, struct thread *thread, int64_t start_ns)
{
    struct ks_record record = {.start_ns = start_ns,
                               .id = thread_next_id(thread),
                               .value = (int64_t)id,
                               .tid = thread->tid,
                               .device = -1,
                               .kind = KS_TURN};
    return (struct entry){record, text_share(name), NULL};
}

/* Ends what the thread is running from `first` on, and returns its chain. */
static const char *pause_from(struct thread *thread, size_t first)
{
    if (first == thread->depth)
        return NULL;
    const char *chain = chain_from(thread, first);
    int64_t now_ns = clock_read(&thread->clock);
    for (size_t at = thread->depth; at-- > first;) {
        struct entry *entry = &thread->open[at].entry;
        if (entry->record.kind == KS_TURN) {
            thread_close_at(thread, at, now_ns);
        } else if (is_running(&thread->open[at])) {
            struct entry turn =
                turn_of(entry->record.id, entry->name, thread, entry->record.start_ns);
            turn.record.end_ns = now_ns > turn.record.start_ns ? now_ns : turn.record.start_ns;
            queue_push(&thread->closed, &turn, false);
            entry->record.flags |= KS_DETACHED;
        }
    }
    return chain;
}

/* Its time in the queue is that in which no executor did any of its work. */
static void note_handover(struct followed *span, int64_t queued_ns, int64_t now_ns)
{
    int64_t unserved_ns = now_ns - span->served_ns;
    if (!span->handed_over++ && unserved_ns > 0)
        span->queued_ns += queued_ns < unserved_ns ? queued_ns : unserved_ns;
}

/* `queued_ns` is -1 unless an executor does the work. */
static void begin_turns(const char *chain, int64_t queued_ns)
{
    struct thread *thread = chain && collecting(KS_BIT(KS_ANNOTATION)) ? thread_of_caller() : NULL;
    if (!thread)
        return;
    lock(thread);
    int64_t now_ns = clock_read(&thread->clock);
    spin_lock(&table_locked);
    for (; *chain; chain += HANDLE_BYTES) {
        uint16_t place = place_in(chain);
        struct open_span *turn = place ? thread_grow(thread) : NULL;
        if (place && !turn)
            dropped[KS_DROP_DEPTH]++;
        if (!turn)
            continue;
        /* Each begins after the one around it, which is how the innermost is told. */
        *turn = (struct open_span){turn_of(table[place].id, table[place].name, thread, now_ns++), 0,
                                   place, true, queued_ns >= 0};
        table[place].turns++;
        if (turn->is_handed_over)
            note_handover(&table[place], queued_ns, now_ns);
    }
    spin_unlock(&table_locked);
    unlock(thread);
    goodbye_note_record();
    thread_bill_turns(thread, now_ns);
}

static void push_floor(uint64_t id)
{
    if (levels++ < MOST_LEVELS)
        floors[levels - 1] = id;
}

/* Where those begin that the thread has opened since its latest ks_enter. */
static size_t first_of_level(const struct thread *thread)
{
    size_t first = thread->depth;
    while (levels && levels <= MOST_LEVELS && first &&
           thread->open[first - 1].entry.record.id > floors[levels - 1])
        first--;
    return first;
}

/* The running annotation with this key, or its latest turn. The depth if there is none. */
static size_t find_running(const struct thread *thread, uintptr_t key)
{
    for (size_t at = thread->depth; at--;) {
        const struct open_span *span = &thread->open[at];
        bool is_turn = span->entry.record.kind == KS_TURN;
        if (is_running(span) && (is_turn ? table[span->followed].key : span->key) == key)
            return at;
    }
    return thread->depth;
}

void ks_enter_executor(const char *chain, int64_t queued_ns)
{
    struct thread *thread = thread_if_known();
    push_floor(thread ? thread->last_id : 0);
    begin_turns(chain, queued_ns);
}

void ks_enter(const char *chain) { ks_enter_executor(chain, -1); }

int ks_enter_late(uintptr_t key)
{
    struct thread *thread = thread_if_known();
    if (levels || !thread)
        return 0;
    lock(thread);
    size_t at = find_running(thread, key);
    if (at < thread->depth)
        push_floor(thread->open[at].entry.record.id - 1);
    unlock(thread);
    return levels != 0;
}

const char *ks_leave(void)
{
    struct thread *thread = thread_if_known();
    const char *chain = NULL;
    if (thread) {
        lock(thread);
        chain = pause_from(thread, first_of_level(thread));
        unlock(thread);
    }
    levels -= levels > 0;
    return chain;
}

const char *ks_running_spans(int since_entering)
{
    struct thread *thread = thread_if_known();
    if (!thread)
        return NULL;
    lock(thread);
    const char *chain = chain_from(thread, since_entering ? first_of_level(thread) : 0);
    unlock(thread);
    return chain;
}

static void set_suspended(const char *chain, bool is_suspended)
{
    int64_t now_ns = wall_ns();
    spin_lock(&table_locked);
    for (; chain && *chain; chain += HANDLE_BYTES) {
        uint16_t place = place_in(chain);
        struct followed *span = &table[place];
        if (place && span->suspended_since_ns && now_ns > span->suspended_since_ns)
            span->suspended_ns += now_ns - span->suspended_since_ns;
        if (place)
            span->suspended_since_ns = is_suspended ? now_ns : 0;
    }
    spin_unlock(&table_locked);
}

const char *ks_suspend(uintptr_t key)
{
    struct thread *thread = thread_if_known();
    if (!thread)
        return NULL;
    lock(thread);
    const char *chain = pause_from(thread, find_running(thread, key));
    unlock(thread);
    set_suspended(chain, true);
    return chain;
}

void ks_resume(const char *chain)
{
    set_suspended(chain, false);
    begin_turns(chain, -1);
}

void ks_disown(uintptr_t key)
{
    struct thread *thread = thread_if_known();
    if (!thread)
        return;
    lock(thread);
    size_t at = find_running(thread, key);
    if (at < thread->depth && thread->open[at].key == key)
        thread->open[at].entry.record.flags |= KS_DETACHED | KS_SUSPENDED;
    unlock(thread);
}

/* The names are those of stream/model/catalog.py. */
static void add_member(struct entry *entry, const char *name, int64_t value)
{
    const struct text *old = entry->detail;
    int kept = old && old->size > 2 ? (int)old->size - 1 : 0; /* all but the closing brace */
    char *json;
    if (value <= 0 || asprintf(&json, "%.*s%c\"%s\":%" PRId64 "}", kept, kept ? old->bytes : "",
                               kept ? ',' : '{', name, value) < 0)
        return;
    struct text *text = text_of_string(KS_TEXT_JSON, json, false);
    free(json);
    if (text) {
        text_release(entry->detail);
        entry->detail = text;
    }
}

int64_t turns_note_close(struct open_span *span, int64_t end_ns)
{
    bool is_turn = span->entry.record.kind == KS_TURN;
    spin_lock(&table_locked);
    struct followed *own = &table[span->followed];
    if (is_turn) {
        own->turns--;
        end_ns = own->ended_ns && own->ended_ns < end_ns ? own->ended_ns : end_ns;
        if (span->is_handed_over)
            own->handed_over--, own->served_ns = end_ns;
    } else {
        own->ended_ns = end_ns;
    }
    struct followed last = *own;
    free_if_unused(span->followed);
    spin_unlock(&table_locked);
    if (!is_turn) {
        int64_t still_ns = last.suspended_since_ns ? end_ns - last.suspended_since_ns : 0;
        add_member(&span->entry, "Queued ns", last.queued_ns);
        add_member(&span->entry, "Suspended ns", last.suspended_ns + still_ns);
    }
    return end_ns;
}

void turns_close_ended(struct thread *thread)
{
    for (size_t at = thread->depth; at--;) {
        if (thread->open[at].entry.record.kind != KS_TURN)
            continue;
        spin_lock(&table_locked);
        int64_t ended_ns = table[thread->open[at].followed].ended_ns;
        spin_unlock(&table_locked);
        if (ended_ns)
            thread_close_at(thread, at, ended_ns);
    }
}

void turns_describe_open(struct entry *entry, uint16_t followed)
{
    spin_lock(&table_locked);
    struct followed span = table[followed];
    spin_unlock(&table_locked);
    if (span.suspended_since_ns)
        entry->record.flags |= KS_SUSPENDED;
    else
        add_member(entry, "Suspended ns", span.suspended_ns);
}

size_t turns_own_push(struct thread *thread, size_t latest)
{
    size_t running = find_running(thread, thread->open[latest].key);
    for (size_t at = 0; running < thread->depth && at < thread->depth; at++) {
        const struct ks_record *own = &thread->open[running].entry.record;
        uint64_t id = own->kind == KS_TURN ? (uint64_t)own->value : own->id;
        if (thread->open[at].entry.record.id == id)
            return at;
    }
    return latest;
}

void turns_forget_after_fork(void)
{
    table_locked = false;
    places_used = first_free = 0;
    levels = 0;
}
