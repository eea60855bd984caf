#include "goodbye.h"
#include "connection.h"

#define LONGEST_HOLD_NS SECOND

_Atomic(enum goodbye) goodbye;
static _Atomic int64_t held_until_ns;

/* The shipper leaves the socket alone while the goodbye stands, so any thread may write to it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ks_shipment empty;

static void send_empty(uint32_t flags)
{
    struct ks_frame frame = {KS_MAGIC, KS_VERSION, KS_FRAME_SHIPMENT, sizeof empty};
    char bytes[sizeof frame + sizeof empty];
    empty.flags = flags;
    memcpy(bytes, &frame, sizeof frame);
    memcpy(bytes + sizeof frame, &empty, sizeof empty);
    connection_send(bytes, sizeof bytes);
}

void goodbye_hold(bool is_held) { held_until_ns = is_held ? steady_ns() + LONGEST_HOLD_NS : 0; }

void goodbye_intend(void) { goodbye = GOODBYE_INTENDED; }

void goodbye_say(struct ks_shipment last)
{
    pthread_mutex_lock(&lock);
    /* With room for taking it back too, which must not keep the job waiting. */
    if (goodbye == GOODBYE_INTENDED && connection_has_room()) {
        empty = last;
        send_empty(KS_GOODBYE);
        goodbye = GOODBYE_SAID;
    }
    pthread_mutex_unlock(&lock);
}

void goodbye_take_back(void)
{
    pthread_mutex_lock(&lock);
    if (goodbye == GOODBYE_SAID)
        send_empty(0);
    goodbye = GOODBYE_NONE;
    pthread_mutex_unlock(&lock);
}

void goodbye_wait_and_take_back(void)
{
    while (goodbye && steady_ns() < held_until_ns)
        nanosleep(&(struct timespec){0, MILLISECOND / 10}, NULL);
    goodbye_take_back();
}

void goodbye_forget_after_fork(void)
{
    held_until_ns = 0;
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    goodbye = GOODBYE_NONE;
}
