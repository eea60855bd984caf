/* Packs queued records into frames, each with the texts that the agent has not seen yet. */
#pragma once
#include "queue.h"

/* Empties the queue into frames. Returns false if the agent went away. */
bool frames_send(struct queue *queue, struct ks_shipment last, uint32_t connection);
