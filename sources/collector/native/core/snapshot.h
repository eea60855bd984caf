/* Takes each thread's closed spans for a shipment, with copies of its open ones. */
#pragma once
#include "queue.h"

/* Returns whether any span has begun or ended since the last call. */
bool spans_collect(struct queue *into, uint32_t connection);
