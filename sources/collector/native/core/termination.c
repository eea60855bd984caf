#include "termination.h"
#include "goodbye.h"
#include "worker.h"

#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>

static struct worker listener = WORKER_INIT;
static void (*prepare)(void);
static struct descriptor server = {.fd = -1};

/* A connection is the request. The asker closes it once it has sent its signal. */
static void answer(int asker)
{
    goodbye_hold(true);
    prepare();
    shutdown(asker, SHUT_WR);
    poll(&(struct pollfd){.fd = asker, .events = POLLIN}, 1, 1000);
    goodbye_hold(false);
}

static void answer_requests(void)
{
    int asker;
    while (is_ours(&server) && (asker = accept4(server.fd, NULL, NULL, SOCK_CLOEXEC)) >= 0) {
        struct ucred who;
        if (!getsockopt(asker, SOL_SOCKET, SO_PEERCRED, &who, &(socklen_t){sizeof who}) &&
            (who.uid == getuid() || !who.uid))
            answer(asker);
        close(asker);
    }
}

void termination_listen(void (*on_request)(void))
{
    if (server.fd >= 0 ||
        keep_descriptor(&server, socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)) < 0)
        return;
    /* An abstract name, which leaves nothing behind. job/termination.py knows it. */
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length = sprintf(address.sun_path + 1, "kinestream-worker-%d", (int)getpid());
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
    prepare = on_request;
    if (bind(server.fd, (struct sockaddr *)&address, size) || listen(server.fd, 4))
        close_descriptor(&server);
    else
        worker_start(&listener, "kinestream", 10 * SECOND, answer_requests);
}

void termination_forget_after_fork(void)
{
    listener = (struct worker)WORKER_INIT;
    close_descriptor(&server);
}
