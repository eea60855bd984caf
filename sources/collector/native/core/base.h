/* What every file of the collector includes first.
 *
 * Lock order: the GPU tracer's lock or the thread registry, then one thread or the sampler, then
 * the shared queue or the texts, then the chunk pool. The tracer calls us with its lock held, so nothing that takes
 * that lock may be called while one of ours is held.
 */
#pragma once
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "../collector.h"

#define MILLISECOND 1000000LL
#define SECOND 1000000000LL
#define COUNT(array) (sizeof(array) / sizeof *(array))

static inline int64_t clock_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

/* The GPU tracer's default. Giving it another clock would corrupt a later profiler's times. */
static inline int64_t wall_ns(void) { return clock_ns(CLOCK_REALTIME); }
static inline int64_t steady_ns(void) { return clock_ns(CLOCK_MONOTONIC); }
