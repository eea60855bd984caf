/* Lets a parent that is about to end this process have it send what it holds first. */
#pragma once
#include "base.h"

/* `prepare` is called for each request, on a thread of its own. Safe to repeat. */
void termination_listen(void (*prepare)(void));
void termination_forget_after_fork(void);
