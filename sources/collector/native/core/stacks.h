/* Python stacks from inside the job, for an agent that may not read it from outside. */
#pragma once
#include "base.h"

/* The shipper calls these. */
void stacks_describe(void);
void stacks_obey(struct ks_stack_orders orders);
bool stacks_send(void);
void stacks_forget_after_fork(void);
