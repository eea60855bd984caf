/* Preloaded in the soak, to step the wall clock and fill the disk without touching the machine's.
 * The file in KINESTREAM_SOAK_FAULTS holds the two numbers below. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static volatile struct {
    int64_t clock_offset_s, disk_is_full;
} *faults;
static __typeof__(clock_gettime) *real_clock_gettime;
static __typeof__(pwrite64) *real_pwrite;

__attribute__((constructor)) static void start(void)
{
    real_clock_gettime = dlsym(RTLD_NEXT, "clock_gettime");
    real_pwrite = dlsym(RTLD_NEXT, "pwrite64");
    int fd = open(getenv("KINESTREAM_SOAK_FAULTS"), O_RDONLY);
    if ((faults = mmap(NULL, sizeof *faults, PROT_READ, MAP_SHARED, fd, 0)) == MAP_FAILED)
        abort();
    close(fd);
}

int clock_gettime(clockid_t clock, struct timespec *time)
{
    int result = real_clock_gettime(clock, time);
    time->tv_sec += clock == CLOCK_REALTIME ? faults->clock_offset_s : 0;
    return result;
}

/* As on a real disk, the write that fills it is cut short, and the next one fails. */
ssize_t pwrite64(int fd, const void *bytes, size_t size, off64_t offset)
{
    if (faults->disk_is_full && size < 4096)
        return errno = ENOSPC, -1;
    return real_pwrite(fd, bytes, faults->disk_is_full ? size - 100 : size, offset);
}
