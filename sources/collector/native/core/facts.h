/* What the agent must know about this process. Kept, so that a restarted agent learns it too. */
#pragma once
#include "base.h"

void facts_print(const char *key, const char *format, ...) __attribute__((format(printf, 2, 3)));
void facts_set_number(const char *key, long long number);
void facts_describe_process(void);
bool facts_send(uint32_t connection);
void facts_forget_after_fork(void);
