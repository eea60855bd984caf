/* Holds off a library's allocations during a fork, as glibc does and GCC 12's AddressSanitizer does
 * not. A child could otherwise inherit a lock of the sanitizer's, and hang in its own malloc.
 * Link with --wrap for each of the four functions. */
#include <pthread.h>
#include <stddef.h>

void *__real_malloc(size_t), *__real_calloc(size_t, size_t), *__real_realloc(void *, size_t);
void __real_free(void *);

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

/* Registered before the collector's own handlers, so this lock is taken last and given up first. */
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(lock, unlock, unlock); }

static void *unlock_with(void *block)
{
    unlock();
    return block;
}

void *__wrap_malloc(size_t size)
{
    lock();
    return unlock_with(__real_malloc(size));
}

void *__wrap_calloc(size_t count, size_t size)
{
    lock();
    return unlock_with(__real_calloc(count, size));
}

void *__wrap_realloc(void *block, size_t size)
{
    lock();
    return unlock_with(__real_realloc(block, size));
}

void __wrap_free(void *block)
{
    lock();
    __real_free(block);
    unlock();
}
