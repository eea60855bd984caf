/* Preloaded in the soak and in tests, to step the wall clock and to fill or freeze the disk without
 * touching the machine's. The file in KINESTREAM_SOAK_FAULTS holds the numbers below. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static volatile struct {
    int64_t clock_offset_s, disk_is_full, disk_is_frozen;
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

static void await_thaw(void)
{
    while (faults->disk_is_frozen)
        usleep(10000);
}

int mkdir(const char *path, mode_t mode)
{
    if (strstr(path, "traces")) /* the sockets' folder is on another disk */
        await_thaw();
    return mkdirat(AT_FDCWD, path, mode);
}

/* As on a real disk, the write that fills it is cut short, and the next one fails. */
ssize_t pwrite64(int fd, const void *bytes, size_t size, off64_t offset)
{
    await_thaw();
    if (faults->disk_is_full && size < 4096)
        return errno = ENOSPC, -1;
    return real_pwrite(fd, bytes, faults->disk_is_full ? size - 100 : size, offset);
}
