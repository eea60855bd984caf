/* A goodbye that is taken back by the next record. While it stands the process holds nothing, so
 * the agent knows that a kill has lost nothing. */
#pragma once
#include "base.h"

enum goodbye { GOODBYE_NONE, GOODBYE_INTENDED, GOODBYE_SAID };
extern _Atomic(enum goodbye) goodbye;

/* While a signal is on its way, a thread that makes a record waits for it, for a moment at most.
 * So a busy process ends between two records. */
void goodbye_hold(bool is_held);
/* The shipper calls these before it collects and after it has sent. */
void goodbye_intend(void);
void goodbye_say(struct ks_shipment last);
void goodbye_take_back(void);
void goodbye_wait_and_take_back(void);
void goodbye_forget_after_fork(void);

/* After a record is made, with no lock held, and before the job goes on. */
static inline void goodbye_note_record(void)
{
    if (atomic_load_explicit(&goodbye, memory_order_relaxed))
        goodbye_wait_and_take_back();
}
