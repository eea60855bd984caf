/* The simulated GPU itself. Each stream is a queue. Work gets its times as soon as all before it
 * has theirs, which is at its launch unless it waits for another process. */
#include "records.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <search.h>

#define LAUNCH_NS 3000
#define QUEUE_DEPTH 1024 /* of each device; a launch waits while it is full */
#define DEFAULT_STREAM_ID 7
#define POLL_NS 200000
#define MAX_RULES 64

struct launched {
    struct launched *next;
    struct work work;
    int64_t at_ns;
    uint32_t correlation;
    uint64_t ticket;
    void *exchange_state;
};

struct knobs sim_knobs;
pthread_mutex_t sim_lock = PTHREAD_MUTEX_INITIALIZER;
_Atomic pid_t sim_initialised_by;
_Thread_local int sim_current_device;
bool sim_has_context[DEVICES];
CUstream sim_streams;

static struct {
    int64_t ends_ns[QUEUE_DEPTH];
    size_t timed, untimed;
} queues[DEVICES];
static struct {
    char *name_part;
    int64_t duration_ns;
} rules[MAX_RULES];
static size_t rule_count, untimed;
static pthread_cond_t has_untimed = PTHREAD_COND_INITIALIZER;
static int log_file = -1;
static bool is_forked;

static int64_t later(int64_t a, int64_t b) { return a > b ? a : b; }

int64_t sim_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* ---- Starting, and what a job can set ---- */

static void on_fork_in_child(void)
{
    sim_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    is_forked = true;
}

void standin_init(void)
{
    pid_t nobody = 0;
    if (!atomic_compare_exchange_strong(&sim_initialised_by, &nobody, getpid()))
        return;
    pthread_atfork(NULL, NULL, on_fork_in_child);
    if (getenv("STANDIN_LOG")) {
        char path[4096];
        snprintf(path, sizeof path, "%s/%d.tsv", getenv("STANDIN_LOG"), getpid());
        log_file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
    }
    const char *path = getenv("CUDA_INJECTION64_PATH");
    void *library = path ? dlopen(path, RTLD_NOW) : NULL;
    int (*initialise)(void) = library ? dlsym(library, "InitializeInjection") : NULL;
    for (int call = 0; initialise && call < 2; call++) /* a tool must bear being called again */
        initialise();
}

static _Atomic int64_t *knob_named(const char *wanted)
{
#define MATCH(name)                                                                                \
    if (!strcmp(wanted, #name))                                                                    \
        return &sim_knobs.name;
    KNOBS(MATCH)
    abort();
}

void standin_set(const char *knob, int64_t value) { *knob_named(knob) = value; }
int64_t standin_get(const char *knob) { return *knob_named(knob); }

void standin_set_kernel_ns(const char *name_part, int64_t duration_ns)
{
    pthread_mutex_lock(&sim_lock);
    size_t at = 0;
    while (at < rule_count && strcmp(rules[at].name_part, name_part))
        at++;
    if (at == MAX_RULES)
        abort();
    if (at == rule_count)
        rules[rule_count++].name_part = strdup(name_part);
    rules[at].duration_ns = duration_ns;
    pthread_mutex_unlock(&sim_lock);
}

static int64_t duration_of(const struct work *work)
{
    for (size_t at = rule_count; work->kind == KERNEL && at--;)
        if (strstr(work->name, rules[at].name_part))
            return rules[at].duration_ns;
    return work->duration_ns;
}

const char *sim_lasting_name(const char *name)
{
    static void *names;
    int (*compare)(const void *, const void *) = (int (*)(const void *, const void *))strcmp;
    const char **found = tfind(name, &names, compare);
    return *(found ? found : (const char **)tsearch(strdup(name), &names, compare));
}

/* ---- Calls ---- */

/* A GPU does not stop and wait for a wall clock that was set back. */
static void follow_clock(int64_t wall_ns)
{
    static int64_t latest_ns;
    if (wall_ns < latest_ns) {
        for (CUstream stream = sim_streams; stream; stream = stream->next)
            stream->free_ns -= latest_ns - wall_ns;
        sim_finish_earlier(latest_ns - wall_ns);
    }
    latest_ns = wall_ns;
}

struct call sim_enter(uint32_t runtime_cbid, uint32_t driver_cbid, const void *parameters)
{
    if (!sim_initialised_by)
        standin_init();
    struct call call = {runtime_cbid, driver_cbid, parameters, (uint32_t)++sim_knobs.correlation};
    if (is_forked)
        call.result = CUDA_ERROR_NOT_INITIALIZED;
    else
        sim_call_back_for(&call, CUPTI_API_ENTER);
    pthread_mutex_lock(&sim_lock);
    follow_clock(call.start_ns = sim_now_ns());
    call.is_traced = !is_forked && sim_begin_tracing(&call);
    return call;
}

/* The call's record comes last, so work is always ahead of its own launch. */
void sim_leave(struct call *call)
{
    if (call->is_traced)
        sim_emit_call(call);
    pthread_mutex_unlock(&sim_lock);
    if (!is_forked)
        sim_call_back_for(call, CUPTI_API_EXIT);
}

/* ---- Streams ---- */

static CUstream add_stream(int device, uint32_t id, int priority)
{
    CUstream stream = malloc(sizeof *stream);
    *stream = (struct CUstream_st){sim_streams, id, device, priority};
    sim_has_context[device] = true;
    return sim_streams = stream;
}

CUstream sim_stream_with_id(int device, uint32_t id)
{
    for (CUstream stream = sim_streams; stream; stream = stream->next)
        if (stream->id == id && stream->device == device)
            return stream;
    return add_stream(device, id, 0);
}

CUstream sim_new_stream(int priority)
{
    static uint32_t next_id = DEFAULT_STREAM_ID + DEVICES;
    return add_stream(sim_current_device, next_id++, priority);
}

CUstream sim_stream(CUstream handle)
{
    static CUstream defaults[DEVICES];
    int device = sim_current_device;
    if (handle > CU_STREAM_PER_THREAD)
        return handle;
    if (!defaults[device])
        defaults[device] = sim_stream_with_id(device, DEFAULT_STREAM_ID + (uint32_t)device);
    return defaults[device];
}

/* ---- Running ---- */

void sim_release(struct moment *moment)
{
    if (moment && !--moment->users)
        free(moment);
}

static void move_bytes(const struct work *work)
{
    if (!work->to || work->bytes > MOVED_BYTES)
        return;
    for (size_t at = 0; work->factors && at < work->bytes / sizeof(int32_t); at++)
        ((int32_t *)work->to)[at] = ((const int32_t *)work->from)[at] * work->factors[at];
    if (work->from && !work->factors)
        memmove(work->to, work->from, work->bytes);
    for (size_t at = 0; work->pattern_bytes && at < work->bytes; at += work->pattern_bytes)
        memcpy((char *)work->to + at, &work->pattern, work->pattern_bytes);
}

/* The truth that tests hold a profile against. It owes nothing to CUPTI. */
static void log_work(CUstream stream, const struct launched *launched, int64_t start_ns)
{
    static const char *const kinds[] = {"kernel", "gpu_memcpy", "gpu_memset"};
    const struct work *work = &launched->work;
    if (log_file >= 0)
        dprintf(log_file, "%s\t%u\t%d\t%u\t%ld\t%ld\t%s\n", kinds[work->kind],
                launched->correlation, stream->device, stream->id, start_ns, stream->free_ns,
                work->name ? work->name : "");
}

/* Returns false if what it waits for has no time yet. */
static bool run(CUstream stream, struct launched *launched)
{
    struct work *work = &launched->work;
    if (work->kind == WAIT && !work->moment->at_ns)
        return false;
    if (work->kind == WAIT)
        stream->free_ns = later(stream->free_ns, work->moment->at_ns);
    if (work->kind == RECORD)
        work->moment->at_ns = later(launched->at_ns, stream->free_ns);
    if (work->moment) {
        sim_release(work->moment);
        return true;
    }

    int64_t start_ns = sim_knobs.skew_ns ? launched->at_ns - sim_knobs.skew_ns
                                         : later(launched->at_ns + LAUNCH_NS, stream->free_ns);
    int64_t met_ns = start_ns;
    if (work->exchange.meet && !(met_ns = work->exchange.meet(launched->exchange_state, start_ns)))
        return false;
    stream->free_ns = met_ns + work->duration_ns;
    move_bytes(work);
    sim_set_times(launched->ticket, start_ns, stream->free_ns);
    log_work(stream, launched, start_ns);
    queues[stream->device].ends_ns[queues[stream->device].timed++ % QUEUE_DEPTH] = stream->free_ns;
    if (work->owns_from)
        free((void *)work->from);
    free(launched->exchange_state);
    return true;
}

static void advance(void)
{
    for (bool has_moved = true; has_moved && untimed;) {
        has_moved = false;
        for (CUstream stream = sim_streams; stream; stream = stream->next) {
            for (struct launched *first; (first = stream->first) && run(stream, first);) {
                stream->first = first->next;
                free(first);
                queues[stream->device].untimed--;
                untimed--;
                has_moved = true;
            }
        }
    }
}

/* For a short while, or until this time if that is known. */
static void sleep_unlocked(int64_t until_ns)
{
    int64_t left_ns = until_ns ? until_ns - sim_now_ns() : POLL_NS;
    pthread_mutex_unlock(&sim_lock);
    if (left_ns > 0)
        nanosleep(&(struct timespec){0, left_ns < 50 * POLL_NS ? left_ns : 50 * POLL_NS}, NULL);
    pthread_mutex_lock(&sim_lock);
    advance();
}

/* A GPU goes on while its host makes no call. */
static void *keep_advancing(void *unused)
{
    for (pthread_mutex_lock(&sim_lock);;) {
        if (untimed)
            sleep_unlocked(sim_now_ns() + 5 * POLL_NS);
        else
            pthread_cond_wait(&has_untimed, &sim_lock);
    }
    return unused;
}

static void enqueue(CUstream stream, struct launched launched)
{
    static pthread_t advancer;
    struct launched *kept = malloc(sizeof *kept);
    *kept = launched;
    stream->last = *(stream->first ? &stream->last->next : &stream->first) = kept;
    queues[stream->device].untimed++;
    untimed++;
    if (!advancer)
        pthread_create(&advancer, NULL, keep_advancing, NULL);
    pthread_cond_signal(&has_untimed);
}

void sim_submit(struct call *call, CUstream stream, struct work work)
{
    if (is_forked)
        return;
    if (stream->capture) {
        sim_add_node(stream->capture, work);
        return;
    }
    work.duration_ns = duration_of(&work);
    struct launched launched = {.work = work, .at_ns = call->start_ns, .correlation = call->id};
    if (!work.moment)
        launched.ticket = sim_emit_work(call, stream, &work);
    if (work.exchange.issue)
        launched.exchange_state = work.exchange.issue(work.exchange.plan);
    if (stream->first || !run(stream, &launched))
        enqueue(stream, launched);
}

void sim_launch(struct call *call, CUstream stream, struct work work)
{
    __auto_type queue = &queues[stream->device];
    while (queue->untimed >= QUEUE_DEPTH)
        sleep_unlocked(0);
    for (int64_t end_ns; (end_ns = queue->ends_ns[queue->timed % QUEUE_DEPTH]) > sim_now_ns();)
        sleep_unlocked(end_ns);
    sim_submit(call, stream, work);
}

/* ---- Waiting ---- */

bool sim_is_idle(CUstream stream) { return !stream->first && stream->free_ns <= sim_now_ns(); }

bool sim_has_passed(struct moment *moment)
{
    return !moment || (moment->at_ns && moment->at_ns <= sim_now_ns());
}

void sim_wait_for_stream(CUstream stream)
{
    while (!sim_is_idle(stream))
        sleep_unlocked(stream->first ? 0 : stream->free_ns);
}

void sim_wait_for_moment(struct moment *moment)
{
    if (!moment)
        return;
    moment->users++; /* its event can be recorded again meanwhile */
    while (!sim_has_passed(moment))
        sleep_unlocked(moment->at_ns);
    sim_release(moment);
}

void sim_wait_for_device(int device)
{
    for (CUstream stream = sim_streams; stream; stream = stream->next)
        if (stream->device == device)
            sim_wait_for_stream(stream);
}

void standin_wait(void)
{
    pthread_mutex_lock(&sim_lock);
    for (CUstream stream = sim_streams; stream; stream = stream->next)
        sim_wait_for_stream(stream);
    pthread_mutex_unlock(&sim_lock);
}
