#include "op_ids.h"
#include "state.h"

void op_ids_push(struct op_ids *stack, uint64_t id)
{
    if (stack->count < COUNT(stack->ids) && gpu_tracer->push_op_id(id))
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
        gpu_tracer->pop_op_id();
    for (; at < count; at++)
        op_ids_push(stack, stack->ids[at]);
}
