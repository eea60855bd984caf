/* Reads the framework's GPU allocator once a second, from when CUDA has started. */
#pragma once
#include "base.h"

void allocator_note_cuda(void);
/* Before the framework's statics are destroyed. */
void allocator_stop(void);
void allocator_forget_after_fork(void);
