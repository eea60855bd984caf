#include "enclosing.h"
#include "threads.h"

/* A capture is made in the first calls or steps, so what is open around these says nothing. */
static bool is_left_by_replays(const char *annotation)
{
    static const char step[] = "ProfilerStep#";
    return !strcmp(annotation, "torch.compile") || strstr(annotation, " (dynamo_timed)") ||
           !strncmp(annotation, step, sizeof step - 1);
}

/* Returns the thread that has the annotation, if this is one of autograd's and has none, or 0. */
static uint32_t find_enclosing(struct thread *thread, struct enclosing *found)
{
    uint32_t origin = 0;
    bool has_annotation = false;
    lock(thread);
    for (size_t at = thread->depth; at--;) {
        const struct entry *entry = &thread->open[at].entry;
        if (entry->record.kind == KS_CPU_OP && !found->op && thread == thread_if_known()) {
            found->op = text_share(entry->name);
            if (entry->record.flags & KS_COLLECTIVE)
                found->collective = text_share(entry->detail);
        }
        bool is_jobs = is_running(&thread->open[at]);
        if (is_jobs && !has_annotation && !is_left_by_replays(entry->name->bytes))
            found->annotation = text_share(entry->name);
        has_annotation |= is_jobs;
        origin = origin ? origin : entry->record.origin;
    }
    unlock(thread);
    return has_annotation ? 0 : origin;
}

struct enclosing spans_around_capture(void)
{
    struct enclosing found = {0};
    struct thread *current = thread_if_known();
    uint32_t origin = current ? find_enclosing(current, &found) : 0;
    if (!origin)
        return found;
    pthread_mutex_lock(&registry_lock);
    for (struct thread *thread = detached.next; thread; thread = thread->next)
        if (thread->tid == origin)
            find_enclosing(thread, &found);
    pthread_mutex_unlock(&registry_lock);
    return found;
}
