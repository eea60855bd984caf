/* The buffers that CUPTI fills. Both callbacks run under CUPTI's own lock. */
#pragma once
#include "api.h"

request_callback buffer_requested;
complete_callback buffer_completed;
/* How many callbacks CUPTI has made, and how many bytes of ours it holds. */
void buffers_traffic(uint64_t *callbacks, size_t *held_bytes);
void buffers_forget_after_fork(void);
/* Fills in the number and the age of the oldest buffer that CUPTI holds. */
void buffers_progress(struct ks_shipment *head, bool is_tracing);
