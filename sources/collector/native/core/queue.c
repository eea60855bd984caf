#include "queue.h"
#include "state.h"

/* With the texts (11 MiB), one frame (3 MiB) and the GPU's buffers, this stays under 64 MiB. */
#define DEFAULT_LIMIT_MB 36
#define CHUNKS_PER_MB ((1u << 20) / sizeof(struct chunk))

_Atomic uint64_t dropped[KS_DROP_REASONS];

static pthread_mutex_t pool_lock = PTHREAD_MUTEX_INITIALIZER;
static struct chunk *spare;
static size_t spare_count;
static _Atomic size_t in_use, limit = DEFAULT_LIMIT_MB * CHUNKS_PER_MB;

static pthread_mutex_t shared_lock = PTHREAD_MUTEX_INITIALIZER;
static struct queue shared;

static struct chunk *chunk_take(bool needed)
{
    if (in_use >= limit && !needed)
        return NULL;
    pthread_mutex_lock(&pool_lock);
    struct chunk *chunk = spare;
    if (chunk) {
        spare = chunk->next;
        spare_count--;
    }
    pthread_mutex_unlock(&pool_lock);
    if (!chunk && !(chunk = malloc(sizeof *chunk)))
        return NULL;
    chunk->next = NULL;
    chunk->used = 0;
    if (++in_use == limit / 8)
        ship_soon();
    return chunk;
}

struct chunk *chunk_recycle(struct chunk *chunk)
{
    struct chunk *next = chunk->next;
    pthread_mutex_lock(&pool_lock);
    bool keep = --in_use + spare_count < limit;
    if (keep) {
        chunk->next = spare;
        spare = chunk;
        spare_count++;
    }
    pthread_mutex_unlock(&pool_lock);
    if (!keep)
        free(chunk);
    return next;
}

void entry_release(const struct entry *entry)
{
    text_release(entry->name);
    text_release(entry->detail);
}

void entry_drop(const struct entry *entry, enum ks_drop reason)
{
    if (entry->record.kind < KS_EXTERNAL && !(entry->record.flags & KS_OPEN))
        dropped[reason]++;
    entry_release(entry);
}

struct entry *queue_push(struct queue *queue, const struct entry *entry, bool needed)
{
    if (!queue->last || queue->last->used == COUNT(queue->last->entries)) {
        struct chunk *chunk = chunk_take(needed);
        if (!chunk) {
            entry_drop(entry, KS_DROP_MEMORY);
            return NULL;
        }
        *(queue->last ? &queue->last->next : &queue->first) = chunk;
        queue->last = chunk;
    }
    struct entry *queued = &queue->last->entries[queue->last->used++];
    __builtin_prefetch((char *)queued + 3 * sizeof *queued, 1); /* the shipper's core had it last */
    *queued = *entry;
    return queued;
}

void queue_append(struct queue *queue, struct queue *emptied)
{
    struct chunk *last = queue->last, *first = emptied->first;
    if (!first)
        return;
    if (last && !first->next && last->used + first->used <= COUNT(last->entries)) {
        /* Or each short-lived thread would hold a whole chunk for a few records. */
        memcpy(last->entries + last->used, first->entries, first->used * sizeof(struct entry));
        last->used += first->used;
        chunk_recycle(first);
    } else {
        *(last ? &last->next : &queue->first) = first;
        queue->last = emptied->last;
    }
    *emptied = (struct queue){0};
}

void queue_discard(struct queue *queue)
{
    for (struct chunk *chunk = queue->first; chunk; chunk = chunk_recycle(chunk))
        for (size_t at = 0; at < chunk->used; at++)
            entry_drop(&chunk->entries[at], KS_DROP_MEMORY);
    *queue = (struct queue){0};
}

void queue_share(struct queue *emptied)
{
    pthread_mutex_lock(&shared_lock);
    queue_append(&shared, emptied);
    pthread_mutex_unlock(&shared_lock);
}

void queue_take_shared(struct queue *into)
{
    pthread_mutex_lock(&shared_lock);
    queue_append(into, &shared);
    pthread_mutex_unlock(&shared_lock);
}

/* A backlog that is draining is no danger, and neither is one frame that was slow to go. */
bool queue_is_crowded(void)
{
    enum { SLACK_CHUNKS = 32 };
    static size_t before, frames;
    size_t now = in_use;
    frames = now > limit / 2 && now + SLACK_CHUNKS > before ? frames + 1 : 0;
    before = now;
    return frames > 1;
}

bool queue_is_filling(void) { return in_use > limit / 4; }

void queue_set_limit(uint32_t megabytes)
{
    limit = (megabytes ? megabytes : DEFAULT_LIMIT_MB) * CHUNKS_PER_MB;
}

/* The parent ships these records. Its chunks may be mid-change, so the child leaves them be. */
void queue_forget_after_fork(void)
{
    pool_lock = shared_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    shared = (struct queue){0};
    spare = NULL;
    in_use = spare_count = 0;
    for (size_t reason = 0; reason < COUNT(dropped); reason++)
        dropped[reason] = 0;
}
