/* Python's own faulthandler writes the stacks, into a file in memory. It is safe only while no
 * frame changes, so we take the GIL for it. */
#include "stacks.h"
#include "connection.h"
#include "facts.h"
#include "state.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#define IDLE_NS (3600 * SECOND)

static struct ks_python python;
static void (*_Atomic dump_all_threads)(int signal);
static struct descriptor file = {.fd = -1};

static struct worker taker = WORKER_INIT;
static _Atomic bool is_wanted;
/* Held while the taker deals with Python, which must not end in the meantime. */
static pthread_mutex_t python_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t dump_lock = PTHREAD_MUTEX_INITIALIZER;
static bool awaits_gil;
static uint32_t dumped_size; /* 0 once it has been sent */
static struct {
    struct ks_stacks head;
    char text[KS_STACKS_BYTES];
} dumped;

static int new_file(void) { return memfd_create("kinestream-stacks", MFD_CLOEXEC); }

int ks_open_stack_file(void) { return keep_descriptor(&file, new_file()); }

void ks_watch_python(const struct ks_python *given)
{
    struct sigaction handler = {0}, usual = {.sa_handler = SIG_DFL};
    python = *given;
    if (python.signal && !sigaction(python.signal, &usual, &handler))
        dump_all_threads = handler.sa_handler;
    stacks_describe();
    ks_watch_thread(NULL, NULL); /* so that the agent learns which thread this is */
}

void ks_forget_python(void)
{
    pthread_mutex_lock(&python_lock);
    dump_all_threads = NULL;
    pthread_mutex_unlock(&python_lock);
    ks_set_fact("python_exits", "1"); /* so py-spy is about to fail, through no fault of its own */
}

void stacks_describe(void)
{
    if (python.version)
        facts_set_number("python", python.version);
}

static void dump_locked(void)
{
    void (*dump)(int) = dump_all_threads;
    if (!dump || !is_ours(&file) || ftruncate(file.fd, 0) || lseek(file.fd, 0, SEEK_SET))
        return;
    dump(python.signal);
    ssize_t size = pread(file.fd, dumped.text, sizeof dumped.text, 0);
    dumped.head = (struct ks_stacks){.time_ns = wall_ns()};
    dumped_size = (uint32_t)sizeof dumped.head + (uint32_t)(size > 0 ? size : 0);
}

static void take(void)
{
    if (!atomic_exchange(&is_wanted, false))
        return;
    pthread_mutex_lock(&python_lock);
    if (dump_all_threads) {
        pthread_mutex_lock(&dump_lock);
        awaits_gil = true;
        pthread_mutex_unlock(&dump_lock);
        int gil = python.take_gil();
        int64_t began_ns = steady_ns();
        pthread_mutex_lock(&dump_lock);
        awaits_gil = false;
        dump_locked();
        dumped.head.held_ns = steady_ns() - began_ns;
        pthread_mutex_unlock(&dump_lock);
        python.release_gil(gil);
    }
    pthread_mutex_unlock(&python_lock);
    ship_soon();
}

void stacks_obey(struct ks_stack_orders orders)
{
    if (orders.reader)
        prctl(PR_SET_PTRACER, (unsigned long)orders.reader, 0, 0, 0); /* fails without Yama */
    if (orders.flags & KS_TAKE_STACKS) {
        is_wanted = true;
        worker_start(&taker, "kinestream", IDLE_NS, take);
        worker_ask(&taker);
    }
    if (orders.flags & KS_TAKE_WITHOUT_GIL) {
        /* One thread keeps the GIL in native code, so no frame can change. */
        pthread_mutex_lock(&dump_lock);
        if (awaits_gil)
            dump_locked();
        pthread_mutex_unlock(&dump_lock);
    }
}

bool stacks_send(void)
{
    /* A copy, since the taker must never wait for the agent while it has the GIL. */
    static char body[sizeof dumped];
    pthread_mutex_lock(&dump_lock);
    struct ks_frame frame = {KS_MAGIC, KS_VERSION, KS_FRAME_STACKS, dumped_size};
    memcpy(body, &dumped, dumped_size);
    dumped_size = 0;
    pthread_mutex_unlock(&dump_lock);
    return !frame.size ||
           (connection_send(&frame, sizeof frame) && connection_send(body, frame.size));
}

void stacks_forget_after_fork(void)
{
    taker = (struct worker)WORKER_INIT;
    python_lock = dump_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    is_wanted = awaits_gil = false;
    dumped_size = 0;
    if (is_ours(&file)) { /* or the parent and the child would write into each other's */
        int own = new_file();
        keep_descriptor(&file, dup3(own, file.fd, O_CLOEXEC));
        close(own);
    }
}
