#include "allocator.h"
#include "queue.h"
#include "state.h"

#include <inttypes.h>
#include <stdio.h>

#define MAX_DEVICES 64
#define REPEAT_ROUNDS 30 /* a reading that has not changed is sent this seldom */

/* Its own thread, since a read waits for as long as the job frees memory. */
static struct worker poller = WORKER_INIT;
static _Atomic(ks_allocator_reader *) reader;
static _Atomic bool cuda_has_started;

static void record(int device, const struct ks_allocator *now)
{
    char json[128];
    snprintf(json, sizeof json,
             "{\"allocated bytes\":%" PRId64 ",\"reserved bytes\":%" PRId64 ",\"retries\":%" PRId64
             "}",
             now->allocated, now->reserved, now->retries);
    int64_t at_ns = wall_ns();
    struct entry entry = {
        {.start_ns = at_ns, .end_ns = at_ns, .device = (int16_t)device, .kind = KS_COUNTER},
        text_of_string(KS_TEXT_PLAIN, "GPU allocator", true),
        text_of_string(KS_TEXT_JSON, json, false)};
    struct queue queue = {0};
    if (entry.name && entry.detail)
        queue_push(&queue, &entry, false);
    else
        entry_drop(&entry, KS_DROP_MEMORY);
    queue_share(&queue);
}

static void poll_allocator(void)
{
    static struct ks_allocator before[MAX_DEVICES];
    static unsigned rounds;
    struct ks_allocator now[MAX_DEVICES];
    ks_allocator_reader *read_devices = reader;
    if (!read_devices || !collecting(KS_BIT(KS_COUNTER)))
        return;
    bool repeats = ++rounds % REPEAT_ROUNDS == 0;
    for (int device = 0, count = read_devices(now, MAX_DEVICES); device < count; device++) {
        if ((repeats && now[device].reserved) || memcmp(&now[device], &before[device], sizeof *now))
            record(device, &now[device]);
        before[device] = now[device];
    }
}

static void start_if_ready(void)
{
    if (reader && cuda_has_started)
        worker_start(&poller, "kinestream", SECOND, poll_allocator);
}

void ks_watch_allocator(ks_allocator_reader *given)
{
    reader = given;
    start_if_ready();
}

void allocator_note_cuda(void)
{
    cuda_has_started = true;
    start_if_ready();
}

void allocator_stop(void)
{
    reader = NULL;
    worker_wait(&poller, worker_ask(&poller), SECOND);
}

void allocator_forget_after_fork(void)
{
    poller = (struct worker)WORKER_INIT;
    cuda_has_started = false;
}
