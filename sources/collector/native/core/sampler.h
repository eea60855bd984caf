/* Under a budget, switches ops on and off as the agent's plan says, and records the stretches. */
#pragma once
#include "queue.h"

/* collect_mask, without ops while they are not observed. */
extern _Atomic uint32_t span_mask;
extern _Atomic bool has_begun_op;

void sampler_set_mask(uint32_t collect);
void sampler_set_plan(const struct ks_plan *plan);
bool sampler_ends_step(const struct text *name);
void sampler_begin_step(void);
/* Observe every op for as long as this is set, whatever the plan. */
void sampler_insist(bool insists);
/* Whether ops are sampled, and have all been observed since the last call. */
bool sampler_has_kept_observing(void);
/* The stretches until now. Those of an idle process are left to grow, so that it sends nothing. */
void sampler_collect(struct queue *into, bool is_idle);

void sampler_lock_for_fork(void);
void sampler_unlock_after_fork(void);
void sampler_forget_after_fork(void);
