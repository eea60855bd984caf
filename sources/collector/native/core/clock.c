#include "clock.h"

_Atomic uint64_t cycle_scale;

/* The kernel uses the cycle counter only if it runs evenly and agrees on all cores. */
static bool kernel_trusts_cycles(void)
{
    char name[8] = "";
    int fd = open("/sys/devices/system/clocksource/clocksource0/current_clocksource",
                  O_RDONLY | O_CLOEXEC);
    bool trusts = fd >= 0 && read(fd, name, sizeof name - 1) > 0 && !strcmp(name, "tsc\n");
    if (fd >= 0)
        close(fd);
    return trusts;
}

void clock_calibrate(void)
{
    static int trusted = -1;
    static uint64_t earlier_cycles;
    static int64_t earlier_ns;
    if (trusted < 0)
        trusted = cycles() && kernel_trusts_cycles();
    int64_t before_ns = steady_ns();
    uint64_t now_cycles = cycles();
    int64_t now_ns = steady_ns();
    /* An interrupted reading, or one too soon after the last, would be imprecise. */
    if (!trusted || now_ns - before_ns > 2000 || now_ns - earlier_ns < 50 * MILLISECOND)
        return;
    if (earlier_cycles && now_cycles > earlier_cycles)
        cycle_scale = (uint64_t)((double)(now_ns - earlier_ns) /
                                 (double)(now_cycles - earlier_cycles) * 0x1p32);
    earlier_cycles = now_cycles;
    earlier_ns = now_ns;
}

int64_t clock_anchor(struct thread_clock *clock)
{
    uint64_t scale = atomic_load_explicit(&cycle_scale, memory_order_relaxed);
    clock->good_for_cycles = 0;
    if (!scale)
        return wall_ns();
    uint64_t before = cycles();
    int64_t now_ns = wall_ns();
    uint64_t took = cycles() - before;
    if (took < ((uint64_t)LONGEST_READING_NS << 32) / scale) {
        clock->anchor_cycles = before + took / 2;
        clock->anchor_ns = now_ns;
        clock->scale = scale;
        clock->good_for_cycles = ((uint64_t)ANCHOR_NS << 32) / scale;
    }
    return now_ns;
}
