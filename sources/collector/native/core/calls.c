/* Functions that Python calls as its own builtins. Unlike Python code, they take no frame, cannot
 * be interrupted by Ctrl-C and are not seen by torch.compile. */
#include "spans.h"
#include "state.h"

#define MOST_MARKS 64
#define TURN_DEPTH 40
#define DEPTH_IN_3_8 8 /* the place of `recursion_depth` among a thread state's ints */

static struct ks_python_api python;
static struct ks_mark *monitored[MOST_MARKS];
static _Atomic size_t monitored_count;

void ks_use_python(const struct ks_python_api *api) { python = *api; }

int ks_monitor(struct ks_mark *mark)
{
    if (monitored_count == MOST_MARKS)
        return 0;
    monitored[monitored_count] = mark;
    return (int)++monitored_count;
}

static void *none(void)
{
    python.add_reference(python.none);
    return python.none;
}

/* Until Python 3.11, our frames need not count towards the job's recursion limit. */
static void add_depth(int levels)
{
    if (python.thread_state) {
        ((int *)python.thread_state())[DEPTH_IN_3_8] += levels;
        return;
    }
    for (; levels < 0; levels++)
        python.leave_recursion();
    for (; levels > 0; levels--)
        if (python.enter_recursion("")) /* the job has lowered its limit */
            python.clear_error();
}

/* The frame names the span, since generators and greenlets end theirs in any order. */
static void *begin_call(struct ks_mark *mark)
{
    if (mark->on_turn && mark->calls++ % KS_CALLS_IN_A_TURN == 0) {
        add_depth(-TURN_DEPTH);
        void *result = python.call(mark->on_turn, NULL);
        add_depth(TURN_DEPTH);
        if (!result)
            return NULL;
        python.drop_reference(result);
    }
    if (mark->on_start)
        return python.call(mark->on_start, NULL);
    struct ks_span span = {(uintptr_t)python.frame(), mark->name, NULL, -1, 0, KS_ANNOTATION, 0};
    if (mark->name && ks_begin(&span))
        __atomic_add_fetch(&mark->open, 1, __ATOMIC_RELAXED);
    return none();
}

static void *end_call(struct ks_mark *mark)
{
    if (mark->on_end)
        return python.call(mark->on_end, NULL);
    uintptr_t key = (uintptr_t)python.frame();
    if (mark->open && spans_end(key))
        __atomic_sub_fetch(&mark->open, 1, __ATOMIC_RELAXED);
    return none();
}

static struct ks_mark *mark_of(void *const *arguments, intptr_t count)
{
    for (size_t at = 0; count && at < monitored_count; at++)
        if (monitored[at]->code == arguments[0])
            return monitored[at];
    return NULL;
}

void *ks_on_start(void *self, void *const *arguments, intptr_t count)
{
    struct ks_mark *mark = mark_of(arguments, count);
    return (void)self, mark ? begin_call(mark) : none();
}

void *ks_on_end(void *self, void *const *arguments, intptr_t count)
{
    struct ks_mark *mark = mark_of(arguments, count);
    return (void)self, mark ? end_call(mark) : none();
}

void *ks_on_enter(void *address, void *const *arguments, intptr_t count)
{
    struct ks_mark *mark = python.pointer_of(address);
    void *result = begin_call(mark);
    if (result)
        add_depth(-mark->frames);
    return (void)arguments, (void)count, result;
}

void *ks_on_exit(void *address, void *const *arguments, intptr_t count)
{
    struct ks_mark *mark = python.pointer_of(address);
    add_depth(mark->frames);
    return (void)arguments, (void)count, end_call(mark);
}

static bool has_text(void *object, const char *wanted)
{
    const char *text = python.text_of(object);
    if (!text)
        python.clear_error();
    return text && !strcmp(text, wanted);
}

void *ks_on_collection(void *self, void *const *arguments, intptr_t count)
{
    if (count)
        spans_note_collection(has_text(arguments[0], "start"));
    return (void)self, none();
}

static struct {
    const char *const *modules;
    void *frame;
    int first_line;
} traced;

void ks_trace_only(const char *const *modules, void *frame, int first_line)
{
    traced.modules = modules, traced.frame = frame, traced.first_line = first_line;
}

static bool is_in_traced_module(void)
{
    void *globals = python.globals();
    void *name = globals ? python.item_of(globals, "__name__") : NULL;
    for (const char *const *module = traced.modules; name && *module; module++)
        if (has_text(name, *module))
            return true;
    return false;
}

int ks_trace(void *tracer, void *frame, int event, void *argument)
{
    enum { CALL, RETURN = 3 };
    bool is_wanted = !traced.frame
                         ? event == CALL && is_in_traced_module()
                         : frame == traced.frame &&
                               (event == RETURN || python.line_of(frame) >= traced.first_line);
    if (!is_wanted)
        return 0;
    const char *name = event == CALL ? "call" : event == RETURN ? "return" : "line";
    python.add_reference(tracer); /* it may take itself off */
    void *result = python.call_with(tracer, "OsO", frame, name, python.none);
    python.drop_reference(tracer);
    python.drop_reference(result);
    return (void)argument, result ? 0 : -1;
}
