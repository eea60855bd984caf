#include "termination.h"
#include "goodbye.h"
#include "worker.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

static struct worker listener = WORKER_INIT;
static void (*prepare)(void);
static _Atomic int fd = -1;
static ino_t inode;

/* A job may close every descriptor and then open its own under the same number. */
static bool socket_is_ours(void)
{
    struct stat status;
    return fd >= 0 && !fstat(fd, &status) && S_ISSOCK(status.st_mode) && status.st_ino == inode;
}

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
    for (int asker; socket_is_ours() && (asker = accept4(fd, NULL, NULL, SOCK_CLOEXEC)) >= 0;) {
        struct ucred who;
        if (!getsockopt(asker, SOL_SOCKET, SO_PEERCRED, &who, &(socklen_t){sizeof who}) &&
            (who.uid == getuid() || !who.uid))
            answer(asker);
        close(asker);
    }
}

void termination_listen(void (*on_request)(void))
{
    int opened = fd < 0 ? socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0) : -1;
    if (opened < 0)
        return;
    /* An abstract name, which leaves nothing behind. job/termination.py knows it. */
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length = sprintf(address.sun_path + 1, "kinestream-worker-%d", (int)getpid());
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
    struct stat status;
    if (!bind(opened, (struct sockaddr *)&address, size) && !listen(opened, 4) &&
        !fstat(opened, &status)) {
        prepare = on_request, inode = status.st_ino;
        fd = fcntl(opened, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
        worker_start(&listener, "kinestream", 10 * SECOND, answer_requests);
    }
    close(opened);
}

void termination_forget_after_fork(void)
{
    listener = (struct worker)WORKER_INIT;
    if (socket_is_ours())
        close(fd);
    fd = -1;
}
