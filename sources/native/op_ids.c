/* The ids of a thread's open ops, as CUPTI sees them. CUPTI can only pop its top id, and ops can
 * end in any order, so the stack is mirrored here. */
#include "internal.h"

void op_ids_push(struct op_ids *stack, uint64_t id)
{
    if (stack->count < COUNT(stack->ids) && cupti_push_id(id))
        stack->ids[stack->count++] = id;
}

/* Goes by what was pushed and not by the settings, so a switch in mid-op leaves no id behind. */
void op_ids_remove(struct op_ids *stack, uint64_t id)
{
    size_t count = stack->count, at = count;
    while (at && stack->ids[at - 1] != id)
        at--;
    if (!at)
        return;
    for (; stack->count >= at; stack->count--)
        cupti_pop_id();
    for (; at < count; at++)
        op_ids_push(stack, stack->ids[at]);
}
