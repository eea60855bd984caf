/* CPU spans: what each thread has open, and what it has closed since the last shipment. */
#pragma once
#include "queue.h"

/* Stacked ranges: a pop closes the thread's latest push. Both return the nesting level. */
int spans_push(uintptr_t key, const char *name, const char *json);
int spans_pop(uintptr_t key);
/* The names of what a CUDA call on this thread is in, or NULL. The caller releases them. */
void spans_innermost(struct text **op, struct text **annotation);
/* Returns whether any span has begun or ended since the last call. */
bool spans_collect(struct queue *into, uint32_t connection);
void spans_collect_timing(struct queue *into);
void spans_forget_after_fork(void);
/* Called before a thread's first span. */
extern void (*_Atomic spans_on_new_thread)(void);
