/* What every file of the collector includes first.
 *
 * Lock order: the GPU tracer's lock or the thread registry, then one thread or the sampler, then
 * the shared queue or the texts, then the chunk pool. The tracer calls us with its lock held, so nothing that takes
 * that lock may be called while one of ours is held.
 */
#pragma once
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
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

/* A job may close every descriptor and then open its own under the same number. */
struct descriptor {
    _Atomic int fd;
    _Atomic uint64_t device, inode;
};

static inline bool is_ours(struct descriptor *kept)
{
    struct stat status;
    return kept->fd >= 0 && !fstat(kept->fd, &status) && status.st_dev == kept->device &&
           status.st_ino == kept->inode;
}

/* With stdout closed, the job's prints would land in what we open next, so that is moved. */
static inline int keep_descriptor(struct descriptor *kept, int opened)
{
    struct stat status = {0};
    bool is_standard = opened >= 0 && opened <= STDERR_FILENO;
    int fd = is_standard ? fcntl(opened, F_DUPFD_CLOEXEC, STDERR_FILENO + 1) : opened;
    if (is_standard)
        close(opened);
    fstat(fd, &status);
    kept->device = status.st_dev;
    kept->inode = status.st_ino;
    return kept->fd = fd;
}

static inline void close_descriptor(struct descriptor *kept)
{
    if (is_ours(kept))
        close(kept->fd);
    kept->fd = -1;
}
