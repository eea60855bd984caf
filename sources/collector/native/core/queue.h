/* Records that wait to be shipped, in chunks from one bounded pool. */
#pragma once
#include "text.h"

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
void queue_discard(struct queue *queue);
void queue_share(struct queue *emptied);
void queue_take_shared(struct queue *into);
/* Call once for each frame. */
bool queue_is_crowded(void);
/* Early enough that observing fewer ops can still prevent a drop. */
bool queue_is_filling(void);
void queue_set_limit(uint32_t megabytes);
void queue_forget_after_fork(void);
void entry_release(const struct entry *entry);
void entry_drop(const struct entry *entry, enum ks_drop reason);
struct chunk *chunk_recycle(struct chunk *chunk); /* returns the next one */
