/* The socket to the agent. Only the shipper's thread uses it, but see goodbye.c. */
#pragma once
#include "base.h"

bool connection_open(void);
bool connection_is_ours(void);
void connection_close(void);
bool connection_send(const void *bytes, size_t size);
/* Whether most of the socket's buffer is free. */
bool connection_has_room(void);

/* The agent's latest settings and orders, and the sum of its stack orders; zero if none came. */
struct received {
    struct ks_settings settings;
    struct ks_orders orders;
    struct ks_stack_orders stacks;
};

/* Returns false if the connection is gone. */
bool connection_receive(struct received *into);
/* When the agent last took bytes, or 0 while there is none. */
int64_t connection_progress_ns(void);
void connection_set_path(const char *path);
void connection_forget_after_fork(void);
