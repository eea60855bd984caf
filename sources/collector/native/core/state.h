/* What every part of the collector reads, and what the core asks of a GPU tracer. */
#pragma once
#include "worker.h"

struct gpu_tracer {
    bool (*push_op_id)(uint64_t id);
    void (*pop_op_id)(void);
    void (*disown_op_ids)(void);
    bool (*has_applied)(uint32_t settings_serial);
    bool (*was_on)(void);
    void (*report_buffers)(struct ks_shipment *head);
    void (*flush_and_wait)(bool last);
    void (*let_go)(void); /* of the GPU, until the collector starts again */
    void (*forget_after_fork)(void);
};

extern const struct gpu_tracer *_Atomic gpu_tracer; /* set before anything is collected */
extern _Atomic uint32_t collect_mask, settings_serial;
extern struct worker shipper;

static inline bool collecting(uint32_t bits)
{
    return atomic_load_explicit(&collect_mask, memory_order_acquire) & bits;
}

static inline void ship_soon(void) { worker_ask(&shipper); }
