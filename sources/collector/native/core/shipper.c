#include "shipper.h"
#include "allocator.h"
#include "clock.h"
#include "connection.h"
#include "facts.h"
#include "frames.h"
#include "goodbye.h"
#include "sampler.h"
#include "snapshot.h"
#include "spans.h"
#include "stacks.h"
#include "termination.h"

/* Under the 100 ms promised, and over the GPU tracer's flush period, whose end asks for a round. */
#define PERIOD_NS (90 * MILLISECOND)
/* An idle job sends few heartbeats, each of which wakes the agent. It first waits for longer than
 * the agent does for a late record, and stays under the second in which silence is counted. */
#define IDLE_AFTER_NS (6 * SECOND)
#define IDLE_PERIOD_NS (750 * MILLISECOND)
/* An exiting job waits this long for an agent that takes nothing, and at most the second. */
#define PATIENCE_NS (3 * SECOND)
#define LONGEST_FLUSH_NS (10 * SECOND)
/* A process that outlives its goodbye takes it back before its silence is counted. */
#define GOODBYE_LIFE_NS (800 * MILLISECOND)
#define GREETING_NS (250 * MILLISECOND)
#define DEFAULT_MASK (KS_ANY_KIND | KS_EXTERNAL_CORRELATION)

enum state { STOPPED, RUNNING, FORKED, LEAVING };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(enum state) state;
static _Atomic bool has_missed_some; /* so its next agent does not see it from its start */
static _Atomic bool is_attached; /* by `kinestream attach`, after which no other agent comes */
static _Atomic pid_t owner, departing;
static _Atomic bool expects_end; /* its parent is about to end it */

/* The shipper's own. Connections are numbered, to tell which of them knows a text. */
static uint32_t connection, applied_serial;
static bool connected, agent_is_ending;
static _Atomic uint32_t delivered_s;
static int64_t goodbye_ns;

static void set_mask_locked(uint32_t collect)
{
    uint32_t before = collect_mask;
    sampler_set_mask(collect);
    if (before & ~collect & (KS_BIT(KS_CPU_OP) | KS_EXTERNAL_CORRELATION))
        gpu_tracer->disown_op_ids();
}

static bool take_settings(void)
{
    struct received received = {0};
    bool is_open = connection_receive(&received);
    struct ks_settings settings = received.settings;
    struct ks_orders orders = received.orders;
    agent_is_ending |= orders.is_last;
    if (orders.delivered_s)
        delivered_s = orders.delivered_s;
    if (orders.plan.chance)
        sampler_set_plan(&orders.plan);
    if (!is_open)
        return false;
    stacks_obey(received.stacks);
    pthread_mutex_lock(&lock);
    if (settings.serial && state == RUNNING) {
        queue_set_limit(settings.backlog_mb);
        set_mask_locked(settings.collect);
        settings_serial = settings.serial;
    }
    pthread_mutex_unlock(&lock);
    uint32_t serial = settings_serial;
    if (gpu_tracer->has_applied(serial))
        applied_serial = serial;
    return true;
}

static bool is_worth_sending(struct ks_shipment head, bool has_news)
{
    static struct ks_shipment before;
    static uint32_t sent_to;
    static int64_t news_ns, sent_ns;
    int64_t now_ns = steady_ns();
    head.watermark_ns = 0;
    for (size_t reason = 0; reason < KS_DROP_REASONS; reason++)
        has_news |= dropped[reason] != 0;
    if (has_news || sent_to != connection || memcmp(&head, &before, sizeof head))
        news_ns = now_ns;
    else if (now_ns - news_ns > IDLE_AFTER_NS && now_ns - sent_ns < IDLE_PERIOD_NS)
        return false;
    before = head, sent_to = connection, sent_ns = now_ns;
    return true;
}

static bool collect_and_send(bool leaving)
{
    struct ks_shipment head = {.serial = applied_serial};
    struct queue from_gpu = {0}, spans = {0}, queue = {0};
    /* What a GPU's tracer holds is never known. */
    bool says_goodbye = atomic_exchange(&expects_end, false) && !leaving && !gpu_tracer->was_on();
    if (says_goodbye)
        goodbye_intend();
    /* In this order, the op around each launch taken here is among the spans, closed or open. */
    gpu_tracer->report_buffers(&head);
    queue_take_shared(&from_gpu);
    head.watermark_ns = wall_ns();
    bool has_news = spans_collect(&spans, connection) || from_gpu.first;
    spans_collect_timing(&spans);
    /* Stretches are cut last and sent first, so the agent has the one around each record. */
    sampler_collect(&queue, !has_news);
    has_news |= queue.first != NULL;
    queue_append(&queue, &spans);
    queue_append(&queue, &from_gpu);
    head.flags =
        (leaving || departing == owner ? KS_GOODBYE : 0) | (gpu_tracer->was_on() ? KS_GPU_ON : 0);
    if (!is_worth_sending(head, has_news || says_goodbye)) {
        queue_discard(&queue); /* it has only the open spans */
        return true;
    }
    bool sent = frames_send(&queue, head, connection);
    if (sent && says_goodbye) {
        goodbye_say(head);
        goodbye_ns = steady_ns();
    }
    return sent;
}

/* An agent that dies takes with it what it had not delivered. The next one declares that gap. */
static void note_lost_agent(void)
{
    take_settings();
    if (!agent_is_ending && connection_is_ours()) {
        facts_set_number("delivered_s", delivered_s);
        facts_set_number("agent_lost_s", wall_ns() / SECOND + 1);
    } else {
        facts_set_number("agent_lost_s", 0);
    }
}

static bool try_to_ship(bool leaving)
{
    if (!connected) {
        if (!connection_open()) {
            has_missed_some |= !collecting(KS_ANY_KIND);
            return false;
        }
        ks_set_fact("reconnected", atomic_exchange(&has_missed_some, true) ? "1" : "");
        connection++;
        agent_is_ending = false;
        settings_serial = applied_serial = 0; /* each agent counts for itself */
    }
    bool sent =
        take_settings() && facts_send(connection) && stacks_send() && collect_and_send(leaving);
    if (!sent)
        note_lost_agent();
    if (!(connected = sent && !leaving))
        connection_close();
    return sent;
}

static void give_up(void)
{
    gpu_tracer->let_go();
    pthread_mutex_lock(&lock);
    if (state == RUNNING) {
        set_mask_locked(0);
        state = STOPPED;
    }
    pthread_mutex_unlock(&lock);
}

static void ship(void)
{
    enum state at_start = state;
    if (at_start == STOPPED)
        return;
    /* A worker that begins to exit just then could be killed between two goodbyes. */
    if (goodbye == GOODBYE_SAID && steady_ns() - goodbye_ns < GOODBYE_LIFE_NS) {
        expects_end = false;
        return;
    }
    goodbye_take_back();
    clock_calibrate();
    /* Twice if the connection has just broken, since an exiting job has no later round. */
    bool was_connected = connected;
    if (!try_to_ship(at_start == LEAVING) && was_connected)
        try_to_ship(at_start == LEAVING);
    if (at_start == LEAVING)
        atomic_compare_exchange_strong(&state, &at_start, STOPPED);
    else if (is_attached && !connected)
        give_up();
}

static void ship_and_wait(void)
{
    int64_t deadline_ns = steady_ns() + LONGEST_FLUSH_NS;
    uint64_t ticket = worker_ask(&shipper);
    while (!worker_wait(&shipper, ticket, 50 * MILLISECOND)) {
        int64_t now_ns = steady_ns();
        if (now_ns > deadline_ns || now_ns - connection_progress_ns() > PATIENCE_NS)
            break;
    }
}

/* A child of vfork or of a raw clone runs no fork handler, and has none of our threads. */
static bool is_running_here(void) { return state == RUNNING && owner == getpid(); }

void ks_flush(void)
{
    if (is_running_here()) {
        gpu_tracer->flush_and_wait(false);
        ship_and_wait();
    }
}

void ks_ship_soon(void) { ship_soon(); }

void ks_farewell(void)
{
    departing = getpid();
    ks_flush();
}

void ks_stay(void)
{
    departing = 0;
    ks_flush();
}

static void prepare_for_termination(void)
{
    if (is_running_here())
        gpu_tracer->flush_and_wait(false);
    expects_end = true;
    ship_and_wait(); /* also if it has begun to exit */
}

void ks_expect_termination(void) { termination_listen(prepare_for_termination); }

static void stop(bool exiting)
{
    if (!is_running_here())
        return;
    if (exiting)
        allocator_stop();
    gpu_tracer->flush_and_wait(exiting);
    if (is_attached && !exiting)
        gpu_tracer->let_go();
    pthread_mutex_lock(&lock);
    if (exiting)
        ks_watch_settings(NULL); /* PyTorch's statics may be gone already */
    set_mask_locked(0);
    state = LEAVING;
    pthread_mutex_unlock(&lock);
    ship_and_wait();
}

void ks_stop(void) { stop(false); }
void stop_at_exit(void) { stop(true); }

/* Most children exec at once, so one gets its thread and socket only with its first span. */
static void on_fork_in_child(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    shipper = (struct worker)WORKER_INIT;
    connected = expects_end = false;
    connection++;
    state = state == RUNNING || state == FORKED ? FORKED : STOPPED;
    gpu_tracer->forget_after_fork();
    connection_forget_after_fork();
    facts_forget_after_fork();
    spans_forget_after_fork();
    queue_forget_after_fork();
    text_forget_after_fork();
    sampler_forget_after_fork();
    stacks_forget_after_fork();
    allocator_forget_after_fork();
    goodbye_forget_after_fork();
    termination_forget_after_fork();
}

static void run_locked(void)
{
    facts_describe_process();
    stacks_describe();
    owner = getpid();
    has_missed_some = is_attached;
    delivered_s = (uint32_t)(wall_ns() / SECOND);
    facts_set_number("agent_lost_s", 0);
    if (state == FORKED)
        ks_expect_termination();
    state = RUNNING;
    sampler_set_mask(collect_mask); /* a forked child has yet to start its sampler */
    worker_start(&shipper, "kinestream", PERIOD_NS, ship);
}

/* An agent that had not heard of a process would not know what a kill has lost. */
static void await_greeting(void) { worker_wait(&shipper, worker_ask(&shipper), GREETING_NS); }

static void resume_after_fork(void)
{
    if (state != FORKED)
        return;
    pthread_mutex_lock(&lock);
    if (state == FORKED)
        run_locked();
    pthread_mutex_unlock(&lock);
    await_greeting();
}

bool shipper_start(const char *socket_path, const struct gpu_tracer *gpu)
{
    static bool has_handlers;
    const char *collect = getenv("KINESTREAM_COLLECT");
    pthread_mutex_lock(&lock);
    bool is_new = state != RUNNING;
    if (is_new) {
        gpu_tracer = gpu;
        is_attached = getenv("KINESTREAM_ATTACHED");
        spans_on_new_thread = resume_after_fork;
        connection_set_path(socket_path);
        /* The agent's settings follow, but the job's first ops should not wait for them. */
        if (state != FORKED)
            set_mask_locked(collect ? (uint32_t)strtoul(collect, NULL, 0) : DEFAULT_MASK);
        if (!has_handlers) {
            pthread_atfork(sampler_lock_for_fork, sampler_unlock_after_fork, on_fork_in_child);
            atexit(stop_at_exit);
            has_handlers = true;
        }
        run_locked();
    }
    pthread_mutex_unlock(&lock);
    if (is_new)
        await_greeting();
    return is_new;
}
