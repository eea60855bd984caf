/* What spans.c and snapshot.c need of turns.c. All but the last need the thread's lock. */
#pragma once
#include "threads.h"

/* Before a span that is `followed`, or a turn, is closed. Returns when it ends. */
int64_t turns_note_close(struct open_span *span, int64_t end_ns);
/* Closes the turns whose annotations have ended. */
void turns_close_ended(struct thread *thread);
/* For a copy of an open annotation that is `followed`, with texts of its own. */
void turns_describe_open(struct entry *entry, uint16_t followed);
/* Tasks pop their ranges in any order. Given the latest push, returns the running task's own. */
size_t turns_own_push(struct thread *thread, size_t latest);
void turns_forget_after_fork(void);
