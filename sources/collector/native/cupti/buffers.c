#include "buffers.h"
#include "records.h"

/* One unfinished kernel holds back its whole buffer, so small buffers keep the lag short. */
#define BUFFER_BYTES (128u << 10)
#define MAX_SPARE 64

struct buffer {
    struct buffer *next;
    int64_t requested_ns;
    uint32_t number;
    _Alignas(8) uint8_t bytes[BUFFER_BYTES];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct buffer *held, *spare; /* `held` is newest first */
static size_t held_count, spare_count;
static uint32_t next_number;
static uint64_t callback_count;

/* Declining can crash CUPTI before 12.9, so load is shed after completion and never here. */
void buffer_requested(uint8_t **bytes, size_t *size, size_t *max_records)
{
    pthread_mutex_lock(&lock);
    struct buffer *buffer = spare ? spare : malloc(sizeof *buffer);
    if (spare) {
        spare = spare->next;
        spare_count--;
    }
    if (buffer) {
        buffer->requested_ns = wall_ns();
        buffer->number = next_number++;
        buffer->next = held;
        held = buffer;
        held_count++;
    }
    callback_count++;
    pthread_mutex_unlock(&lock);
    *bytes = buffer ? buffer->bytes : NULL;
    *size = buffer ? BUFFER_BYTES : 0;
    *max_records = 0;
}

static struct buffer **find_held(const uint8_t *bytes)
{
    struct buffer **link = &held;
    while (*link && (*link)->bytes != bytes)
        link = &(*link)->next;
    return link;
}

void buffer_completed(void *context, uint32_t stream, uint8_t *bytes, size_t size, size_t valid)
{
    (void)context, (void)stream, (void)size;
    pthread_mutex_lock(&lock);
    struct buffer *buffer = *find_held(bytes);
    callback_count++;
    pthread_mutex_unlock(&lock);
    if (!buffer)
        return; /* another tool's, and not ours to free */

    /* Decoded here, while the names that the records point to are sure to be alive. */
    struct queue queue = {0};
    records_decode(bytes, valid, buffer->number, buffer->requested_ns, &queue);
    queue_share(&queue);

    /* Only now, so that buffers_progress never vouches for records that are not yet queued. */
    pthread_mutex_lock(&lock);
    *find_held(bytes) = buffer->next;
    held_count--;
    if (spare_count < MAX_SPARE) {
        buffer->next = spare;
        spare = buffer;
        spare_count++;
        buffer = NULL;
    }
    pthread_mutex_unlock(&lock);
    free(buffer);
}

void buffers_progress(struct ks_shipment *head, bool is_tracing)
{
    pthread_mutex_lock(&lock);
    head->buffers_done = next_number;
    for (struct buffer *buffer = held; buffer && is_tracing; buffer = buffer->next) {
        head->buffers_done = buffer->number;
        head->oldest_buffer_ns = buffer->requested_ns;
    }
    pthread_mutex_unlock(&lock);
}

void buffers_traffic(uint64_t *callbacks, size_t *held_bytes)
{
    pthread_mutex_lock(&lock);
    *callbacks = callback_count;
    *held_bytes = held_count * BUFFER_BYTES;
    pthread_mutex_unlock(&lock);
}

void buffers_forget_after_fork(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    held = spare = NULL;
    held_count = spare_count = 0;
}
