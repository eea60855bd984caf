#include "worker.h"

#include <signal.h>

static bool wait_until(struct worker *worker, int64_t deadline_ns)
{
    struct timespec deadline = {deadline_ns / SECOND, deadline_ns % SECOND};
    return !pthread_cond_timedwait(&worker->changed, &worker->lock, &deadline);
}

static void *work(void *pointer)
{
    struct worker *worker = pointer;
    pthread_mutex_lock(&worker->lock);
    for (;;) {
        uint64_t round = worker->asked;
        int64_t next_ns = steady_ns() + worker->period_ns;
        if (worker->follows_wall_clock)
            next_ns -= wall_ns() % worker->period_ns;
        pthread_mutex_unlock(&worker->lock);
        worker->job();
        pthread_mutex_lock(&worker->lock);
        worker->done = round;
        pthread_cond_broadcast(&worker->changed);
        while (worker->asked == round && wait_until(worker, next_ns))
            continue;
    }
    return NULL;
}

void worker_start(struct worker *worker, const char *name, int64_t period_ns, void (*job)(void))
{
    pthread_mutex_lock(&worker->lock);
    if (!worker->running) {
        pthread_condattr_t steady;
        pthread_condattr_init(&steady);
        pthread_condattr_setclock(&steady, CLOCK_MONOTONIC);
        pthread_cond_init(&worker->changed, &steady);
        worker->period_ns = period_ns;
        worker->job = job;

        /* The job's signals must never land on one of our threads. */
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        pthread_t thread;
        worker->running = !pthread_create(&thread, NULL, work, worker);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        if (worker->running) {
            pthread_setname_np(thread, name); /* by which job/fork_warning.py knows it */
            pthread_detach(thread);
        }
    }
    pthread_mutex_unlock(&worker->lock);
}

uint64_t worker_ask(struct worker *worker)
{
    pthread_mutex_lock(&worker->lock);
    uint64_t ticket = worker->running ? ++worker->asked : 0;
    if (ticket)
        pthread_cond_broadcast(&worker->changed);
    pthread_mutex_unlock(&worker->lock);
    return ticket;
}

bool worker_wait(struct worker *worker, uint64_t ticket, int64_t timeout_ns)
{
    int64_t deadline_ns = steady_ns() + timeout_ns;
    pthread_mutex_lock(&worker->lock);
    while (worker->done < ticket && wait_until(worker, deadline_ns))
        continue;
    bool done = worker->done >= ticket;
    pthread_mutex_unlock(&worker->lock);
    return done;
}
