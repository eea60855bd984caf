/* Makes a simulated training job's calls, faster than Python could. The collector is the real one. */
#define _GNU_SOURCE
#include <time.h>

#include "../../sources/collector/native/collector.h"

#define BURST 48 /* launches between two looks at the clock */

struct load {
    __typeof__(ks_begin) *begin;
    __typeof__(ks_end) *end;
    uint32_t (*call)(int is_runtime, uint32_t cbid);
    uint32_t (*launch)(const char *kernel, uint32_t stream, int64_t duration_ns);
    const char **kernels, **ops;
    int64_t kernel_count, op_count, launch_ns, sequence;
};

/* Six activities for each launch, as in a real trace: three ops, two calls and the kernel.
 * `origin` is the forward thread, for a backward phase. */
void run_phase(struct load *load, int64_t launches, int64_t from_ns, uint32_t origin)
{
    uint64_t random = 1 + origin % 2;
    for (int64_t at = 0; at < launches; at++) {
        if (at % BURST == 0) {
            int64_t due_ns = from_ns + at * load->launch_ns;
            struct timespec due = {due_ns / 1000000000, due_ns % 1000000000};
            clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL);
        }
        random = random * 6364136223846793005u + 1442695040888963407u;
        int64_t kernel = (int64_t)(random >> 33) % load->kernel_count;
        int64_t sequence = origin ? load->sequence - at - 1 : load->sequence++;
        const char *outer = load->ops[kernel % load->op_count];
        const char *inner = load->ops[(kernel + 1) % load->op_count];
        load->begin(&(struct ks_span){1, outer, NULL, sequence, origin, KS_CPU_OP, 0});
        load->begin(&(struct ks_span){2, "aten::empty", NULL, -1, 0, KS_CPU_OP, 0});
        load->end(2);
        load->begin(&(struct ks_span){2, inner, NULL, -1, 0, KS_CPU_OP, 0});
        load->call(1, 135);
        load->launch(load->kernels[kernel], 7 + (kernel % 8 > 5) * (uint32_t)(kernel % 2 + 1),
                     load->launch_ns * (1 + kernel % 7) / 5);
        load->end(2);
        load->end(1);
    }
}

/* Ops that launch nothing, as views and allocations do. */
void run_plain_ops(struct load *load, int64_t count)
{
    while (count--)
        if (load->begin(&(struct ks_span){2, "aten::view", NULL, -1, 0, KS_CPU_OP, 0}))
            load->end(2);
}
