/* A thread that does one job every period, and at once when asked. */
#pragma once
#include "base.h"

struct worker {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    uint64_t asked, done;
    bool running;
    bool follows_wall_clock; /* so that its rounds fall together with those of other processes */
    int64_t period_ns;
    void (*job)(void);
};

void worker_start(struct worker *worker, const char *name, int64_t period_ns, void (*job)(void));
/* Returns a ticket for a round that begins after this call. */
uint64_t worker_ask(struct worker *worker);
bool worker_wait(struct worker *worker, uint64_t ticket, int64_t timeout_ns);
#define WORKER_INIT {.lock = PTHREAD_MUTEX_INITIALIZER}
