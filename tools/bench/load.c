/* Makes a simulated training job's calls, faster than Python could. The collector is the real one. */
#define _GNU_SOURCE
#include <time.h>

#include "../../sources/collector/native/collector.h"

#define BURST 48 /* launches between two looks at the clock */

uint32_t standin_call(int is_runtime, uint32_t cbid);
uint32_t standin_launch(const char *kernel, uint32_t stream, int64_t duration_ns);

static int64_t next_sequence;

/* Six activities for each launch, as in a real trace: three ops, two calls and the kernel.
 * There is an op for every four kernels. `origin` is the forward thread, for a backward phase. */
void run_phase(const char **kernels, const char **ops, int kernel_count, int launches,
               int launch_ns, int64_t from_ns, uint32_t origin)
{
    uint64_t random = 1 + origin % 2;
    for (int64_t at = 0; at < launches; at++) {
        if (at % BURST == 0) {
            int64_t due_ns = from_ns + at * launch_ns;
            struct timespec due = {due_ns / 1000000000, due_ns % 1000000000};
            clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL);
        }
        random = random * 6364136223846793005u + 1442695040888963407u;
        int64_t kernel = (int64_t)(random >> 33) % kernel_count;
        int64_t sequence = origin ? next_sequence - at - 1 : next_sequence++;
        const char *outer = ops[kernel % (kernel_count / 4)];
        const char *inner = ops[(kernel + 1) % (kernel_count / 4)];
        ks_begin(&(struct ks_span){1, outer, NULL, sequence, origin, KS_CPU_OP, 0});
        ks_begin(&(struct ks_span){2, "aten::empty", NULL, -1, 0, KS_CPU_OP, 0});
        ks_end(2);
        ks_begin(&(struct ks_span){2, inner, NULL, -1, 0, KS_CPU_OP, 0});
        standin_call(1, 135);
        standin_launch(kernels[kernel], 7 + (kernel % 8 > 5) * (uint32_t)(kernel % 2 + 1),
                       launch_ns * (1 + kernel % 7) / 5);
        ks_end(2);
        ks_end(1);
    }
}

/* Ops that launch nothing, as views and allocations do. */
void run_plain_ops(int count)
{
    while (count--)
        if (ks_begin(&(struct ks_span){2, "aten::view", NULL, -1, 0, KS_CPU_OP, 0}))
            ks_end(2);
}
