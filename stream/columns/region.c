/* A region of memory for NumPy's large arrays alone. region.py says why.
 *
 * It is handed out in units, at the lowest address that has room, which leaves the fewest holes.
 * Small arrays, and any that it has no room for, come from malloc. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define EXPORT __attribute__((visibility("default")))
#define UNIT ((size_t)8 << 10)
#define UNITS ((size_t)1 << 16)
#define SMALLEST (4 * UNIT)
#define LARGEST ((size_t)32 << 20)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char *region;
static bool is_taken[UNITS];
static uint32_t lengths[UNITS]; /* of the array that begins at each unit */

static bool is_ours(const char *array)
{
    return region && (uintptr_t)array - (uintptr_t)region < UNITS * UNIT;
}

/* The first unit from `at` on that is taken, or that is free. `end` if there is none before it. */
static size_t next(bool taken, size_t at, size_t end)
{
    const bool *found = memchr(is_taken + at, taken, end - at);
    return found ? (size_t)(found - is_taken) : end;
}

static void *take(size_t size)
{
    if (!region || size < SMALLEST || size > LARGEST)
        return NULL;
    size_t length = (size + UNIT - 1) / UNIT, first, end = 0;
    pthread_mutex_lock(&lock);
    do {
        first = next(false, end, UNITS);
        end = first + length <= UNITS ? next(true, first, first + length) : UNITS;
    } while (end - first < length && end < UNITS);
    bool fits = end - first == length && first + length <= UNITS;
    if (fits) {
        memset(is_taken + first, true, length);
        lengths[first] = (uint32_t)length;
    }
    pthread_mutex_unlock(&lock);
    return fits ? region + first * UNIT : NULL;
}

static void *allocate(void *context, size_t size)
{
    (void)context;
    void *array = take(size);
    return array ? array : malloc(size);
}

static void *allocate_zeros(void *context, size_t count, size_t each)
{
    (void)context;
    void *array = count <= LARGEST && each <= LARGEST ? take(count * each) : NULL;
    return array ? memset(array, 0, count * each) : calloc(count, each);
}

static void release(void *context, void *array, size_t size)
{
    (void)context, (void)size;
    if (!is_ours(array)) {
        free(array);
        return;
    }
    size_t first = (size_t)((char *)array - region) / UNIT;
    pthread_mutex_lock(&lock);
    memset(is_taken + first, false, lengths[first]);
    pthread_mutex_unlock(&lock);
}

static void *resize(void *context, void *array, size_t size)
{
    if (!is_ours(array))
        return realloc(array, size);
    size_t held = lengths[(size_t)((char *)array - region) / UNIT] * UNIT;
    void *moved = allocate(context, size);
    if (moved) {
        memcpy(moved, array, held < size ? held : size);
        release(context, array, held);
    }
    return moved;
}

/* Version 1 of NumPy's PyDataMem_Handler. */
static const struct {
    char name[127];
    uint8_t version;
    void *context;
    void *(*allocate)(void *, size_t);
    void *(*allocate_zeros)(void *, size_t, size_t);
    void *(*resize)(void *, void *, size_t);
    void (*release)(void *, void *, size_t);
} handler = {"kinestream", 1, NULL, allocate, allocate_zeros, resize, release};

EXPORT const void *region_handler(void)
{
    if (!region) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        void *mapped = mmap(NULL, UNITS * UNIT, PROT_READ | PROT_WRITE, flags, -1, 0);
        region = mapped == MAP_FAILED ? NULL : mapped;
    }
    return &handler;
}

/* Gives the free units back to the system. */
EXPORT void region_trim(void)
{
    pthread_mutex_lock(&lock);
    for (size_t first, end = 0; region && (first = next(false, end, UNITS)) < UNITS;) {
        end = next(true, first, UNITS);
        /* To whole pages, which can be as large as 64 KiB. */
        size_t from = (first * UNIT + 0xffff) & ~(size_t)0xffff, to = end * UNIT & ~(size_t)0xffff;
        if (from < to)
            madvise(region + from, to - from, MADV_DONTNEED);
    }
    pthread_mutex_unlock(&lock);
}
