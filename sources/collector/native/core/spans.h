/* CPU spans: what each thread has open, and what it has closed since the last shipment. */
#pragma once
#include "queue.h"

/* Stacked ranges: a pop closes the thread's latest push. Both return the nesting level. A push
 * with no name is not recorded. */
int spans_push(uintptr_t key, const char *name, const char *json, uint8_t flags);
int spans_pop(uintptr_t key);
/* ks_end, which says whether there was such a span. */
bool spans_end(uintptr_t key);
void spans_note_collection(bool has_begun);

void spans_collect_timing(struct queue *into);
void spans_forget_after_fork(void);
/* Called before a thread's first span. */
extern void (*_Atomic spans_on_new_thread)(void);
