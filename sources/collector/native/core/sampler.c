#include "sampler.h"
#include "state.h"

#define SLICE_NS (20 * MILLISECOND)

_Atomic uint32_t span_mask;
_Atomic bool has_begun_op;

static _Atomic(struct text *) step_end;
static _Atomic bool was_unobserved;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct worker ticker = WORKER_INIT;
static void (*watcher)(uint32_t collect);
static struct ks_plan plan = {.chance = KS_ALWAYS};
static struct ks_record stretch = {.kind = KS_STRETCH, .value = KS_ALWAYS}; /* the open one */
static struct queue ended;
static int64_t step_began_ns, credit, due;
static bool is_insisting;
static unsigned short random_state[3];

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

/* Picks one of every 1/chance turns, at a random place among them. That favours no rhythm of the
 * job, and leaves no long wait as independent draws would. */
static void draw(uint8_t flags)
{
    bool is_chosen = plan.chance >= KS_ALWAYS;
    if (!is_chosen && (is_chosen = (credit += plan.chance) > due)) {
        credit -= KS_ALWAYS;
        due = nrand48(random_state) % KS_ALWAYS;
    }
    observe(is_chosen ? plan.chance : 0, flags);
}

static void tick(void)
{
    pthread_mutex_lock(&lock);
    bool had_ops = atomic_exchange(&has_begun_op, false);
    bool is_overdue = plan.overdue_ms && steady_ns() - step_began_ns > plan.overdue_ms * MILLISECOND;
    if (collecting(KS_SAMPLED)) {
        if (is_overdue && plan.flags & KS_OBSERVES_SLOW)
            observe(KS_ALWAYS, KS_MID_STEP);
        else if (plan.flags & KS_BY_STEP && !is_overdue)
            observe(stretch.value, 0); /* which stops if the queue fills */
        else if (stretch.value && !had_ops)
            observe(KS_ALWAYS, 0); /* it costs nothing, and shows where a job hangs */
        else
            draw(KS_MID_STEP);
    }
    pthread_mutex_unlock(&lock);
}

bool sampler_ends_step(const struct text *name)
{
    const struct text *wanted = atomic_load_explicit(&step_end, memory_order_acquire);
    return wanted && name && !strncmp(name->bytes, wanted->bytes, wanted->size);
}

void sampler_begin_step(void)
{
    pthread_mutex_lock(&lock);
    step_began_ns = steady_ns();
    if (collecting(KS_SAMPLED) && plan.flags & KS_BY_STEP)
        draw(0);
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
        memcpy(random_state, &(int64_t){step_began_ns * getpid()}, sizeof random_state);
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
    ticker = (struct worker)WORKER_INIT;
    plan = (struct ks_plan){.chance = KS_ALWAYS};
    stretch = (struct ks_record){.kind = KS_STRETCH, .value = KS_ALWAYS};
    ended = (struct queue){0};
    step_end = NULL;
    is_insisting = false;
    publish(true);
    pthread_mutex_unlock(&lock);
}
