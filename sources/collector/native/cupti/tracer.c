#include "tracer.h"
#include "../core/allocator.h"
#include "../core/sampler.h"
#include "../core/shipper.h"
#include "buffers.h"
#include "graphs.h"
#include "load.h"
#include "records.h"

#include <stdio.h>

#define FLUSH_PERIOD_NS (80 * MILLISECOND)
#define LONGEST_WAIT_NS (2 * SECOND)
#define QUIET_ROUNDS 6
#define API_RECORD_BYTES 40
#define GPU_WORK (KS_BIT(KS_KERNEL) | KS_BIT(KS_MEMCPY) | KS_BIT(KS_MEMSET) | KS_BIT(KS_SYNC))
#define NEEDS_CALLS (GPU_WORK | KS_BIT(KS_RUNTIME) | KS_BIT(KS_DRIVER))

enum state { UNTRIED, ON, OFF };

/* In the order of enabling: peer copies need copies, and events need synchronisation. */
static const struct {
    int kind;
    uint32_t wanted_by;
    const char *name;
} kinds[] = {
    {KIND_RUNTIME, NEEDS_CALLS, "cuda_runtime"},
    {KIND_DRIVER, NEEDS_CALLS, "cuda_driver"},
    {KIND_EXTERNAL_CORRELATION, KS_EXTERNAL_CORRELATION, "external_correlation"},
    {KIND_CONCURRENT_KERNEL, KS_BIT(KS_KERNEL), "kernel"},
    /* With kernels alone, CUPTI 13.0 is reported to use up its device buffers in long runs. */
    {KIND_MEMCPY, KS_BIT(KS_MEMCPY) | KS_BIT(KS_KERNEL), "gpu_memcpy"},
    {KIND_MEMCPY_PEER, KS_BIT(KS_MEMCPY), "peer_gpu_memcpy"},
    {KIND_MEMSET, KS_BIT(KS_MEMSET) | KS_BIT(KS_KERNEL), "gpu_memset"},
    {KIND_SYNCHRONIZATION, KS_BIT(KS_SYNC), "cuda_sync"},
    {KIND_CUDA_EVENT, KS_BIT(KS_SYNC), "cuda_event"},
    {KIND_OVERHEAD, KS_BIT(KS_OVERHEAD), "overhead"},
};

/* cuLaunchKernel, cuLaunchKernelEx and cuGraphLaunch, each with its per-thread-stream twin */
static const uint32_t launch_cbids[] = {307, 442, 652, 653, 514, 515};

/* Serialises our control calls. The buffer callbacks never take it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(enum state) state;
static _Atomic bool exiting, was_on;
static _Atomic uint32_t applied_serial;
static _Atomic uint64_t launches_watched;
static struct worker flusher = WORKER_INIT;
static void *subscriber;
static char rival[64];
static bool enabled[COUNT(kinds)];

static bool is_on(void) { return atomic_load_explicit(&state, memory_order_acquire) == ON; }
static bool has_been_on(void) { return was_on; }
static void report_buffers(struct ks_shipment *head) { buffers_progress(head, is_on()); }
static bool has_applied(uint32_t serial) { return !is_on() || applied_serial == serial; }

static bool push_op_id(uint64_t id)
{
    return collecting(KS_EXTERNAL_CORRELATION) && is_on() &&
           !cupti.ActivityPushExternalCorrelationId(EXTERNAL_CUSTOM2, id | id_era);
}

/* While links are off, an op can open inside one whose id is still on CUPTI's stack. Its launches
 * would link to that outer op, so ids carry an era, and those of an earlier one are ignored. */
static void disown_op_ids(void)
{
    id_era_began_ns = wall_ns();
    id_era += ~ERA_BITS + 1;
}

static void pop_op_id(void)
{
    uint64_t id;
    cupti.ActivityPopExternalCorrelationId(EXTERNAL_CUSTOM2, &id);
}

static bool is_call_kind(size_t at) { return kinds[at].wanted_by == NEEDS_CALLS; }

/* In 12.8 and 12.9, tracing an event also timestamps it on the device, which puts work on the
 * job's streams and cannot be switched off. */
static bool is_intrusive(size_t at)
{
    return kinds[at].kind == KIND_CUDA_EVENT && cupti.version >= 26 && cupti.version <= 28;
}

static void report_refusal(const char *kind, int error)
{
    char key[32];
    const char *name = NULL;
    if (cupti.GetResultString)
        cupti.GetResultString(error, &name);
    snprintf(key, sizeof key, "refused.%s", kind);
    facts_print(key, "error %d (%s)", error, name ? name : "no name");
}

/* Returns CUPTI's error if kernels are wanted and cannot be had. */
static int apply(uint32_t collect)
{
    int kernel_error = 0;
    bool is_paused = !(collect & KS_ANY_KIND);
    records_want_calls(collect & NEEDS_CALLS);
    /* API tracing stays on once it is on: switching it off and on again loses the kernels of
     * every graph that was captured before. So a job that starts paused has it on too. */
    for (size_t at = COUNT(kinds); at--;) {
        if (enabled[at] && !(collect & kinds[at].wanted_by) && !is_call_kind(at)) {
            cupti.ActivityDisable(kinds[at].kind);
            enabled[at] = false;
        }
    }
    for (size_t at = 0; at < COUNT(kinds); at++) {
        bool is_wanted = collect & kinds[at].wanted_by || (is_paused && is_call_kind(at));
        if (!enabled[at] && is_wanted && !is_intrusive(at)) {
            int error = cupti.ActivityEnable(kinds[at].kind);
            enabled[at] = true;
            if (kinds[at].kind == KIND_CONCURRENT_KERNEL)
                kernel_error = error;
            if (error)
                report_refusal(kinds[at].name, error);
            if (kinds[at].kind == KIND_DRIVER)
                records_mute_noise(true); /* afterwards, since enabling a kind unmutes it */
        }
    }
    if (enabled[0] && !is_paused)
        records_mute_queries(collect & KS_SAMPLED);
    return kernel_error;
}

static void flush(bool forced)
{
    size_t lost = 0;
    flush_is_forced = forced;
    cupti.ActivityFlushAll(forced ? FLUSH_FORCED : 0);
    flush_is_forced = false;
    if (!cupti.ActivityGetNumDroppedRecords(NULL, 0, &lost))
        dropped[KS_DROP_TRACER] += lost;
}

/* Leaves CUPTI as it was found. cuptiFinalize is skipped: it crashes with graphs before 12.6. */
static void release(void)
{
    if (enabled[0]) {
        records_mute_noise(false);
        records_mute_queries(false);
    }
    for (size_t at = COUNT(kinds); at--;)
        if (enabled[at])
            cupti.ActivityDisable(kinds[at].kind);
    flush(true);
    cupti.Unsubscribe(subscriber);
    sampler_insist(false); /* the end of a capture would go unseen */
    state = OFF;
}

/* CUPTI uses the wall clock, except on WSL. */
static void measure_clock(void)
{
    uint64_t theirs;
    int64_t before_ns = wall_ns();
    if (cupti.GetTimestamp(&theirs))
        return;
    int64_t after_ns = wall_ns(), offset_ns = before_ns / 2 + after_ns / 2 - (int64_t)theirs;
    if (llabs(offset_ns) > 86400 * SECOND && (!gpu_clock_offset_ns || after_ns - before_ns < 20000))
        gpu_clock_offset_ns = offset_ns;
}

static void on_callback(void *user, int domain, uint32_t cbid, const void *data)
{
    (void)user;
    if (!graphs_on_callback(domain, cbid, data))
        launches_watched++;
}

static void watch_launches(bool watch)
{
    for (size_t at = 0; at < COUNT(launch_cbids); at++)
        cupti.EnableCallback(watch, subscriber, DOMAIN_DRIVER, launch_cbids[at]);
    launches_watched = 0;
}

/* A tool can register its own buffer callbacks over ours, and CUPTI reports no error. The sign is
 * more launches than our buffers can hold, with no request for another. Counting launches has a
 * cost, so it is done only while no buffer moves. */
static bool is_displaced(void)
{
    static uint64_t last_callbacks;
    static unsigned quiet, suspect;
    uint64_t callbacks, launches = launches_watched / 2; /* called on entry and on exit */
    size_t held_bytes;
    buffers_traffic(&callbacks, &held_bytes);
    if (callbacks != last_callbacks || !enabled[0]) {
        if (quiet >= QUIET_ROUNDS)
            watch_launches(false);
        last_callbacks = callbacks;
        quiet = suspect = 0;
    } else if (quiet < QUIET_ROUNDS) {
        if (++quiet == QUIET_ROUNDS)
            watch_launches(true);
    } else if (launches * API_RECORD_BYTES > held_bytes) {
        suspect++;
    }
    return suspect > 2;
}

static void flush_round(void)
{
    static bool described;
    pthread_mutex_lock(&lock);
    if (state == ON && is_displaced()) {
        /* The enabled kinds are the other tool's now, so they stay as they are. */
        cupti.Unsubscribe(subscriber);
        state = OFF;
        gpu_status("another tool in the job took over CUPTI");
    }
    if (state == ON) {
        bool last = exiting;
        uint32_t serial = settings_serial;
        int error = apply(collect_mask);
        if (error)
            gpu_status("CUPTI refused to trace kernels, with error %d", error);
        if (gpu_clock_offset_ns)
            measure_clock();
        flush(false);
        applied_serial = serial;
        if (gpu_has_worked && !described) {
            cuda_describe_devices();
            described = true;
        }
        if (last) {
            flush(true);
            state = OFF;
        }
        ship_soon();
    }
    pthread_mutex_unlock(&lock);
}

/* On the flusher's thread, so that the job's wait stays bounded even if CUPTI hangs. */
static void flush_and_wait(bool last)
{
    if (!is_on())
        return;
    if (last)
        exiting = true;
    worker_wait(&flusher, worker_ask(&flusher), LONGEST_WAIT_NS);
}

static void report_rival(void)
{
    gpu_status("%s started in the job, and keeps CUPTI until the job ends", rival);
}

static bool take_cupti(void)
{
    if (*rival) {
        report_rival();
        return false;
    }
    if (!cupti_load())
        return false;
    int error = cupti.Subscribe(&subscriber, on_callback, NULL);
    if (error) {
        if (error == ERROR_OTHER_SUBSCRIBER)
            gpu_status("another tool, such as Nsight or cuda-gdb, already holds CUPTI");
        else
            gpu_status("cuptiSubscribe failed with error %d; run `kinestream doctor`", error);
        return false;
    }
    was_on = true;
    measure_clock();
    if ((error = cupti.SetThreadIdType(THREAD_ID_SYSTEM)) ||
        (error = cupti.ActivityRegisterCallbacks(buffer_requested, buffer_completed)) ||
        (error = apply(collect_mask))) {
        gpu_status("CUPTI refused to trace kernels, with error %d", error);
        release();
        return false;
    }
    graphs_watch(subscriber);
    return true;
}

void cupti_attach(void)
{
    /* Loading CUPTI can initialise CUDA, which calls InitializeInjection again on this thread. */
    static _Thread_local bool attaching;
    if (attaching)
        return;
    attaching = true;
    allocator_note_cuda();
    pthread_mutex_lock(&lock);
    if (state == UNTRIED) {
        state = take_cupti() ? ON : OFF;
        if (state == ON) {
            gpu_status("on");
            atexit(stop_at_exit); /* again, to run before the handlers of CUDA and CUPTI */
            worker_start(&flusher, "kinestream-gpu", FLUSH_PERIOD_NS, flush_round);
        }
    }
    pthread_mutex_unlock(&lock);
    attaching = false;
}

/* Without a driver some CUPTI releases crash on any call, so only a running CUDA leads here. */
void cupti_attach_if_cuda_runs(void)
{
    if (state != UNTRIED)
        flush_and_wait(false); /* which switches on again what an earlier profile switched off */
    else if (cuda_runs())
        cupti_attach();
    else
        cuda_check_for_driver();
}

void ks_stand_down(const char *tool)
{
    pthread_mutex_lock(&lock);
    snprintf(rival, sizeof rival, "%s", tool);
    if (state == ON) {
        flush(false);
        release();
        report_rival();
    }
    pthread_mutex_unlock(&lock);
}

static void let_go(void)
{
    pthread_mutex_lock(&lock);
    if (state == ON) {
        flush(false);
        release();
        memset(enabled, 0, sizeof enabled);
        state = UNTRIED;
    }
    pthread_mutex_unlock(&lock);
}

/* CUDA does not survive a fork, and a flush in the child would hang. */
static void forget_after_fork(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    flusher = (struct worker)WORKER_INIT;
    if (state == ON)
        state = OFF;
    was_on = false;
    buffers_forget_after_fork();
    graphs_forget_after_fork();
}

const struct gpu_tracer cupti_tracer = {
    push_op_id,     pop_op_id,      disown_op_ids, has_applied,       has_been_on,
    report_buffers, flush_and_wait, let_go,        forget_after_fork,
};
