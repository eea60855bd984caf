#include "connection.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>

static pthread_mutex_t address_lock = PTHREAD_MUTEX_INITIALIZER;
static struct sockaddr_un address = {.sun_family = AF_UNIX};
static struct descriptor agent = {.fd = -1};
static _Atomic int64_t progress_ns;

static struct {
    struct ks_frame frame;
    char body[sizeof(struct ks_orders)];
} inbox;
static size_t inbox_used;

void connection_set_path(const char *path)
{
    pthread_mutex_lock(&address_lock);
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    pthread_mutex_unlock(&address_lock);
    progress_ns = steady_ns();
}

bool connection_is_ours(void) { return is_ours(&agent); }

void connection_close(void)
{
    close_descriptor(&agent);
    inbox_used = 0;
}

bool connection_open(void)
{
    pthread_mutex_lock(&address_lock);
    struct sockaddr_un target = address;
    pthread_mutex_unlock(&address_lock);

    int type = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, room = 4 << 20;
    if (keep_descriptor(&agent, socket(AF_UNIX, type, 0)) < 0 ||
        connect(agent.fd, (struct sockaddr *)&target, sizeof target)) {
        close_descriptor(&agent);
        progress_ns = 0;
        return false;
    }
    setsockopt(agent.fd, SOL_SOCKET, SO_SNDBUF, &room, sizeof room);
    progress_ns = steady_ns();
    return true;
}

/* Waits for as long as the agent lives. Meanwhile the queues fill, and then drop and count. */
bool connection_send(const void *bytes, size_t size)
{
    while (size) {
        if (!connection_is_ours())
            return false;
        ssize_t sent = send(agent.fd, bytes, size, MSG_NOSIGNAL | MSG_DONTWAIT);
        if (sent > 0) {
            bytes = (const char *)bytes + sent;
            size -= (size_t)sent;
            progress_ns = steady_ns();
        } else if (errno == EAGAIN || errno == EINTR) {
            poll(&(struct pollfd){.fd = agent.fd, .events = POLLOUT}, 1, 100);
        } else {
            return false;
        }
    }
    return true;
}

bool connection_has_room(void)
{
    struct pollfd socket = {.fd = agent.fd, .events = POLLOUT};
    return connection_is_ours() && poll(&socket, 1, 0) == 1 && socket.revents == POLLOUT;
}

static size_t body_size(uint16_t type)
{
    if (type == KS_FRAME_STACK_ORDERS)
        return sizeof(struct ks_stack_orders);
    return type == KS_FRAME_ORDERS ? sizeof(struct ks_orders) : sizeof(struct ks_settings);
}

static void take_body(struct received *into)
{
    struct ks_stack_orders stacks;
    if (inbox.frame.type == KS_FRAME_STACK_ORDERS) {
        memcpy(&stacks, inbox.body, sizeof stacks);
        into->stacks.flags |= stacks.flags;
        into->stacks.reader = stacks.reader ? stacks.reader : into->stacks.reader;
    } else if (inbox.frame.type == KS_FRAME_ORDERS) {
        memcpy(&into->orders, inbox.body, sizeof into->orders);
    } else {
        memcpy(&into->settings, inbox.body, sizeof into->settings);
    }
}

bool connection_receive(struct received *into)
{
    while (connection_is_ours()) {
        bool has_head = inbox_used >= sizeof inbox.frame;
        size_t size = has_head ? body_size(inbox.frame.type) : 0;
        if (has_head && (inbox.frame.magic != KS_MAGIC || inbox.frame.version != KS_VERSION ||
                         inbox.frame.size != size))
            return false;
        size_t missing = sizeof inbox.frame + size - inbox_used;
        if (!missing) {
            take_body(into);
            inbox_used = 0;
            continue;
        }
        ssize_t got = recv(agent.fd, (char *)&inbox + inbox_used, missing, MSG_DONTWAIT);
        if (got <= 0)
            return got < 0 && (errno == EAGAIN || errno == EINTR);
        inbox_used += (size_t)got;
    }
    return false;
}

int64_t connection_progress_ns(void) { return progress_ns; }

void connection_forget_after_fork(void)
{
    address_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    connection_close();
    progress_ns = steady_ns();
}
