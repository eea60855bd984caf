/* The wall clock for a thread that reads it twice per op.
 *
 * clock_gettime drains the processor's pipeline, and was a third of our cost per op. So a thread
 * calls it at most every 100 us, and counts cycles in between. Even while NTP slews at its limit,
 * that is off by 50 ns at most.
 */
#pragma once
#include "base.h"

#define ANCHOR_NS 100000
#define LONGEST_READING_NS 200

struct thread_clock {
    uint64_t anchor_cycles, good_for_cycles, scale;
    int64_t anchor_ns, latest_ns;
};

/* Nanoseconds per 2^32 cycles, or 0 while cycles cannot stand in for the clock. */
extern _Atomic uint64_t cycle_scale;

/* Called by the shipper in every round. */
void clock_calibrate(void);
int64_t clock_anchor(struct thread_clock *clock);

static inline uint64_t cycles(void)
{
#ifdef __x86_64__
    return __builtin_ia32_rdtsc();
#else
    return 0;
#endif
}

static inline int64_t clock_read(struct thread_clock *clock)
{
    uint64_t elapsed = clock->good_for_cycles ? cycles() - clock->anchor_cycles : 0;
    int64_t now_ns = elapsed < clock->good_for_cycles
                         ? clock->anchor_ns + (int64_t)(elapsed * clock->scale >> 32)
                         : clock_anchor(clock);
    /* A new anchor must not undo the order of two readings. A real step back is let through. */
    if (now_ns < clock->latest_ns && clock->latest_ns - now_ns < ANCHOR_NS)
        return clock->latest_ns;
    return clock->latest_ns = now_ns;
}
