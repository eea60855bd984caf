#include "snapshot.h"
#include "sampler.h"
#include "state.h"
#include "turns.h"

/* A thread that is in an op, and has shown none while all were observed, is still in an earlier
 * one. It gets an open span for it, so that a hang there is seen. */
static void push_unobserved_op(struct thread *thread, struct queue *into, bool has_kept_observing)
{
    bool is_still = thread->is_in_op && !thread->closed.first && collecting(KS_SAMPLED);
    for (size_t at = 0; is_still && at < thread->depth; at++)
        is_still = thread->open[at].entry.record.kind != KS_CPU_OP;
    if (!is_still || !thread->is_in_op(thread->op_state))
        thread->stuck_since_ns = 0;
    else if (!thread->stuck_since_ns && has_kept_observing)
        thread->stuck_since_ns = wall_ns();
    if (!thread->stuck_since_ns)
        return;
    struct entry entry = {{.start_ns = thread->stuck_since_ns,
                           .value = -1,
                           .tid = thread->tid,
                           .device = -1,
                           .kind = KS_CPU_OP,
                           .flags = KS_OPEN},
                          text_of_string(KS_TEXT_PLAIN, "an op that was not observed", true),
                          NULL};
    queue_push(into, &entry, true);
}

bool spans_collect(struct queue *into, uint32_t connection)
{
    static uint64_t open_before; /* the sum of their ids, which are never used again */
    uint64_t open_now = 0;
    bool has_news = false, has_kept_observing = sampler_has_kept_observing();
    pthread_mutex_lock(&registry_lock);
    for (struct thread *thread = &detached; thread; thread = thread->next) {
        lock(thread);
        turns_close_ended(thread);
        if (thread->name && thread->named_to != connection) {
            thread_push_name(thread, into);
            thread->named_to = connection;
            has_news = true;
        }
        for (size_t at = 0; at < thread->depth; at++) {
            struct entry entry = thread->open[at].entry;
            if (!entry.record.kind)
                continue;
            entry.record.flags |= KS_OPEN;
            open_now += entry.record.id;
            text_share(entry.name);
            text_share(entry.detail);
            if (thread->open[at].followed && entry.record.kind == KS_ANNOTATION)
                turns_describe_open(&entry, thread->open[at].followed);
            queue_push(into, &entry, true);
        }
        push_unobserved_op(thread, into, has_kept_observing);
        open_now += (uint64_t)thread->stuck_since_ns;
        has_news |= thread->closed.first != NULL;
        struct queue closed = thread->closed;
        thread->closed = (struct queue){0};
        unlock(thread);
        queue_append(into, &closed);
    }
    pthread_mutex_unlock(&registry_lock);
    has_news |= open_now != open_before;
    open_before = open_now;
    return has_news;
}
