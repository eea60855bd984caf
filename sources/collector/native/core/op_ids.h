/* The ids of a thread's open ops, as the GPU tracer has them. It can only pop its top id, and ops
 * can end in any order, so the stack is mirrored here. */
#pragma once
#include "base.h"

struct op_ids {
    size_t count;
    uint64_t ids[256];
};

void op_ids_push(struct op_ids *stack, uint64_t id);
void op_ids_remove(struct op_ids *stack, uint64_t id);
