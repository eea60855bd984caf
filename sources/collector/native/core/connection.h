/* The socket to the agent. Only the shipper's thread uses it. */
#pragma once
#include "base.h"

bool connection_open(void);
bool connection_is_ours(void);
void connection_close(void);
bool connection_send(const void *bytes, size_t size);
/* Leaves the agent's latest of each, if any came. Returns false if the connection is gone. */
bool connection_receive(struct ks_settings *settings, struct ks_orders *orders);
/* When the agent last took bytes, or 0 while there is none. */
int64_t connection_progress_ns(void);
void connection_set_path(const char *path);
void connection_forget_after_fork(void);
