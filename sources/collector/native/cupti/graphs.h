/* The op and the annotation that were open when each node of a CUDA graph was captured. They are
 * kept in the job, since graphs are captured once and the job outlives its agents. */
#pragma once
#include "../core/base.h"

void graphs_watch(void *subscriber);
/* Returns false for a callback that is not about graphs. */
bool graphs_on_callback(int domain, uint32_t cbid, const void *data);
/* The id of the KS_TEXT_PLAIN that names a node's op and annotation, or 0 if it has none. */
uint32_t graphs_link_of(uint64_t node);
void graphs_forget_after_fork(void);
