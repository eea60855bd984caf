#include "sampler.h"
#include "state.h"

#define SLICE_NS (20 * MILLISECOND)
#define TICKER_INIT {.lock = PTHREAD_MUTEX_INITIALIZER, .follows_wall_clock = true}

_Atomic uint32_t span_mask;
_Atomic bool has_begun_op;

static _Atomic(struct text *) step_end;
static _Atomic bool was_unobserved;
static _Atomic uint64_t boundaries; /* that could end a step, and so the same on all ranks */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct worker ticker = TICKER_INIT;
static void (*watcher)(uint32_t collect);
static struct ks_plan plan = {.chance = KS_ALWAYS};
static struct ks_record stretch = {.kind = KS_STRETCH, .value = KS_ALWAYS}; /* the open one */
static struct queue ended;
static int64_t step_began_ns;
static bool is_insisting;

static void publish(bool with_ops)
{
    uint32_t mask = collect_mask & ~(with_ops ? 0 : KS_BIT(KS_CPU_OP));
    if (atomic_exchange(&span_mask, mask) != mask && watcher)
        watcher(mask);
}

static void cut(void)
{
    stretch.end_ns = wall_ns();
    if (stretch.start_ns && stretch.start_ns < stretch.end_ns)
        queue_push(&ended, &(struct entry){.record = stretch}, true);
    stretch.start_ns = collecting(KS_SAMPLED) ? stretch.end_ns : 0;
    stretch.flags = 0;
}

/* Ops go on before an observed stretch starts and off after it ends, so it misses none. */
static void observe(int64_t chance, uint8_t flags)
{
    if (queue_is_filling() && !(plan.flags & KS_CAPTURING))
        chance = 0;
    if (is_insisting)
        chance = KS_ALWAYS;
    if (chance == stretch.value)
        return;
    if (chance)
        publish(true);
    cut();
    stretch.flags = stretch.value ? 0 : flags;
    stretch.value = chance;
    if (!chance) {
        was_unobserved = true;
        publish(false);
    }
}

/* Ranks wait for each other, so each would pay for the others' observed turns unless all chose the
 * same. The choice is therefore a function of the turn's number. Multiples of the golden ratio
 * follow no rhythm of the job, and leave no long wait as independent draws would. */
static void draw(uint64_t turn, uint8_t flags)
{
    uint64_t shift = ((turn >> 10) + 1) * 0xbf58476d1ce4e5b9u; /* anew for each 1,024 turns */
    shift = (shift ^ shift >> 31) * 0x94d049bb133111ebu;
    uint64_t place = (turn * 0x9e3779b97f4a7c15u + shift) >> 32;
    observe(place * KS_ALWAYS >> 32 < plan.chance ? plan.chance : 0, flags);
}

static void tick(void)
{
    pthread_mutex_lock(&lock);
    bool had_ops = atomic_exchange(&has_begun_op, false);
    bool is_overdue =
        plan.overdue_ms && steady_ns() - step_began_ns > plan.overdue_ms * MILLISECOND;
    if (collecting(KS_SAMPLED)) {
        if (is_overdue && plan.flags & KS_OBSERVES_SLOW)
            observe(KS_ALWAYS, KS_MID_STEP);
        else if (plan.flags & KS_BY_STEP && !is_overdue)
            observe(stretch.value, 0); /* which stops if the queue fills */
        else if (stretch.value && !had_ops)
            observe(KS_ALWAYS, 0); /* it costs nothing, and shows where a job hangs */
        else
            draw((uint64_t)((wall_ns() + SLICE_NS / 2) / SLICE_NS), KS_MID_STEP);
    }
    pthread_mutex_unlock(&lock);
}

/* They are counted from the start, since each rank hears at another time which one ends a step. */
static bool may_end_step(const char *name)
{
    static const char *const starts[] = {"Optimizer.step#", "ProfilerStep#", "kinestream."};
    for (size_t at = 0; at < COUNT(starts); at++)
        if (*name == *starts[at] && !strncmp(name, starts[at], strlen(starts[at])))
            return true;
    return false;
}

bool sampler_ends_step(const struct text *name)
{
    if (name && may_end_step(name->bytes))
        boundaries++;
    const struct text *wanted = atomic_load_explicit(&step_end, memory_order_acquire);
    return wanted && name && !strncmp(name->bytes, wanted->bytes, wanted->size);
}

void sampler_begin_step(void)
{
    pthread_mutex_lock(&lock);
    step_began_ns = steady_ns();
    if (collecting(KS_SAMPLED) && plan.flags & KS_BY_STEP)
        draw(boundaries, 0);
    pthread_mutex_unlock(&lock);
}

void sampler_insist(bool insists)
{
    pthread_mutex_lock(&lock);
    if ((is_insisting = insists) && collecting(KS_SAMPLED))
        observe(KS_ALWAYS, KS_MID_STEP);
    pthread_mutex_unlock(&lock);
}

void sampler_set_plan(const struct ks_plan *given)
{
    size_t size = strnlen(given->step_end, sizeof given->step_end);
    struct text *name = size ? text_of(KS_TEXT_PLAIN, given->step_end, size, true) : NULL;
    if (name && !name->id) { /* only a text in the table lives long enough */
        text_release(name);
        name = NULL;
    }
    pthread_mutex_lock(&lock);
    if (atomic_exchange(&step_end, name) != name)
        step_began_ns = steady_ns();
    plan = *given;
    if (collecting(KS_SAMPLED) && plan.chance >= KS_ALWAYS)
        observe(KS_ALWAYS, KS_MID_STEP);
    pthread_mutex_unlock(&lock);
}

void sampler_set_mask(uint32_t collect)
{
    pthread_mutex_lock(&lock);
    collect_mask = collect;
    if (collecting(KS_SAMPLED) != (stretch.start_ns != 0)) {
        cut();
        stretch.value = KS_ALWAYS;
        step_began_ns = steady_ns();
    }
    publish(stretch.value);
    pthread_mutex_unlock(&lock);
    if (collect & KS_SAMPLED)
        worker_start(&ticker, "kinestream", SLICE_NS, tick);
}

void ks_watch_settings(void (*new_watcher)(uint32_t))
{
    pthread_mutex_lock(&lock);
    if ((watcher = new_watcher))
        watcher(span_mask);
    pthread_mutex_unlock(&lock);
}

bool sampler_has_kept_observing(void)
{
    bool is_observing = span_mask & KS_BIT(KS_CPU_OP);
    return !atomic_exchange(&was_unobserved, !is_observing) && collecting(KS_SAMPLED);
}

void sampler_collect(struct queue *into, bool is_idle)
{
    pthread_mutex_lock(&lock);
    if (!is_idle || stretch.value != KS_ALWAYS)
        cut();
    queue_append(into, &ended);
    pthread_mutex_unlock(&lock);
}

/* The watcher takes a lock of its own, which a child must not inherit in mid-switch. */
void sampler_lock_for_fork(void) { pthread_mutex_lock(&lock); }
void sampler_unlock_after_fork(void) { pthread_mutex_unlock(&lock); }

/* The child observes everything until it has a plan of its own. */
void sampler_forget_after_fork(void)
{
    ticker = (struct worker)TICKER_INIT;
    plan = (struct ks_plan){.chance = KS_ALWAYS};
    stretch = (struct ks_record){.kind = KS_STRETCH, .value = KS_ALWAYS};
    ended = (struct queue){0};
    step_end = NULL;
    is_insisting = false;
    publish(true);
    pthread_mutex_unlock(&lock);
}
