/* What the collector exports to the job's Python code and to the PyTorch observer. */
#pragma once
#include <stdint.h>

#include "wire.h"

#ifdef __cplusplus
extern "C" {
#endif

#define KS_EXPORT __attribute__((visibility("default")))

struct ks_span {
    uintptr_t key; /* names the span to ks_end; unique among open spans */
    const char *name;
    const char *json; /* an object, or NULL */
    int64_t sequence; /* autograd's sequence number, or -1 */
    uint32_t origin;  /* for a backward op, the thread that ran the forward op */
    uint8_t kind, flags;
};

struct ks_python {
    int (*take_gil)(void);
    void (*release_gil)(int state);
    int version; /* 311 for 3.11 */
    int signal;  /* for which faulthandler has just been registered, or 0 */
};

/* Python's own functions, which ctypes has found, so that one build serves every version. */
struct ks_python_api {
    void *none;
    void (*add_reference)(void *object), (*drop_reference)(void *object);
    void *(*call)(void *function, void *arguments);
    void *(*call_with)(void *function, const char *format, ...);
    void *(*frame)(void), *(*globals)(void);
    int (*line_of)(void *frame);
    void *(*item_of)(void *dictionary, const char *key);
    const char *(*text_of)(void *string);
    void *(*pointer_of)(void *number);
    void (*clear_error)(void);
    int (*enter_recursion)(const char *where);
    void (*leave_recursion)(void);
    void *(*thread_state)(void); /* only in 3.8, where those two are macros */
};

#define KS_CALLS_IN_A_TURN 512
/* A span or a mark of this name is not recorded. Python times its own part of a call with it. */
#define KS_REHEARSAL "kinestream.rehearsal"

/* A marked function. */
struct ks_mark {
    const void *code;        /* by which sys.monitoring names it */
    const char *name;        /* of its spans; with NULL they are not recorded */
    void *on_start, *on_end; /* Python to call in place of recording a span, or NULL */
    void *on_turn;           /* Python to call before the first of each turn of calls, or NULL */
    int frames;              /* that its wrapper adds to the stack */
    uint32_t calls, open;
};

struct ks_allocator {
    int64_t allocated, reserved, retries;
};
/* Fills in up to `most` devices, and returns how many. */
typedef int ks_allocator_reader(struct ks_allocator *devices, int most);

/* Start shipping to $KINESTREAM_AGENT_SOCKET. Returns 0 if that is not set. Safe to repeat. */
KS_EXPORT int ks_start(void);
/* Ship what has been collected, waiting a bounded time for the agent to take it. */
KS_EXPORT void ks_flush(void);
/* Have it shipped now, without waiting for that. */
KS_EXPORT void ks_ship_soon(void);
/* ks_flush for a process that is about to exec, or to exit without running its handlers. */
KS_EXPORT void ks_farewell(void);
/* Takes that back, after an exec that has failed. */
KS_EXPORT void ks_stay(void);
/* For a worker, whose parent may end it at any time. A forked child needs no such call. */
KS_EXPORT void ks_expect_termination(void);
/* Flush, say goodbye and collect nothing until the next ks_start. */
KS_EXPORT void ks_stop(void);
/* Tell this and any later agent something about the process. */
KS_EXPORT void ks_set_fact(const char *key, const char *value);
/* Tell it again what a launcher's variables say, which the job may have set since. */
KS_EXPORT void ks_read_environment(void);
KS_EXPORT void ks_watch_allocator(ks_allocator_reader *reader);
/* Call `watcher` with what is being recorded now, and from any thread when that changes. */
KS_EXPORT void ks_watch_settings(void (*watcher)(uint32_t collect));
/* Let other threads ask whether this one is in an op, which may have begun unobserved. */
KS_EXPORT void ks_watch_thread(int (*is_in_op)(const void *state), const void *state);
/* A descriptor for faulthandler to write to, or -1. */
KS_EXPORT int ks_open_stack_file(void);
/* Keep faulthandler's handler, to call it when the agent asks, and give its signal back. */
KS_EXPORT void ks_watch_python(const struct ks_python *python);
/* Before Python ends, and without the GIL. */
KS_EXPORT void ks_forget_python(void);
/* Leave CUPTI to `tool` for the rest of the process's life. */
KS_EXPORT void ks_stand_down(const char *tool);

/* Returns 0 if the span is not recorded; ks_end is then not needed. */
KS_EXPORT int ks_begin(const struct ks_span *span);
KS_EXPORT void ks_end(uintptr_t key);
/* ks_begin for an annotation, in a form that is cheap through ctypes. Its key is `name`. */
KS_EXPORT int ks_annotate(const char *name, const char *json);
/* Replace the metadata of this thread's innermost open annotation whose name begins so, unless
 * `json` is NULL. Returns 0 if there is none. */
KS_EXPORT int ks_describe_innermost(const char *prefix, const char *json);
/* Replace that of the span with this key by `json`, which has a stack, if stacks are collected. */
KS_EXPORT void ks_describe_wait(uintptr_t key, const char *json);
/* Annotations that outlast a turn of their thread, which core/turns.c explains. A chain is NULL if
 * it is empty, and one that is returned is good until the thread's next call. */
KS_EXPORT void ks_enter(const char *chain);
KS_EXPORT void ks_enter_executor(const char *chain, int64_t queued_ns);
/* As if ks_enter had come just before this span began. Returns 0 if one has come already. */
KS_EXPORT int ks_enter_late(uintptr_t key);
/* Pauses what is still running since the latest of those three, and returns its chain. */
KS_EXPORT const char *ks_leave(void);
KS_EXPORT const char *ks_running_spans(int since_entering);
/* The same for a generator's span and those inside it, whose time until ks_resume is counted. */
KS_EXPORT const char *ks_suspend(uintptr_t key);
KS_EXPORT void ks_resume(const char *chain);
/* For a span that may be suspended at any time without our knowing. */
KS_EXPORT void ks_disown(uintptr_t key);
/* Record an instant or a counter sample. */
KS_EXPORT void ks_point(int kind, const char *name, const char *json);
/* Mark the end of a step, whichever kinds are collected, unless none is. */
KS_EXPORT void ks_step(const char *json);
/* The same for a server's model step, which counts only while nothing else makes steps. */
KS_EXPORT void ks_model_step(const char *json);
KS_EXPORT void ks_name_thread(const char *name);
/* The time that our Python has taken from the job. Python adds to it. */
KS_EXPORT extern int64_t ks_python_ns;

KS_EXPORT void ks_use_python(const struct ks_python_api *api);
/* Makes a mark known to ks_on_start and ks_on_end, for good. Returns 0 if there are too many. */
KS_EXPORT int ks_monitor(struct ks_mark *mark);
/* Builtins of the METH_FASTCALL kind: callbacks for sys.monitoring, then `__enter__` and `__exit__`
 * for a wrapper, whose `self` is the address of its mark, and an entry for gc.callbacks. */
typedef void *ks_builtin(void *self, void *const *arguments, intptr_t count);
KS_EXPORT ks_builtin ks_on_start, ks_on_end, ks_on_enter, ks_on_exit, ks_on_collection;
/* For PyEval_SetTrace. It calls `tracer` only for `frame`, from its `first_line` on, or while that
 * is NULL for the calls in `modules`, a list of names that ends with NULL. */
KS_EXPORT int ks_trace(void *tracer, void *frame, int event, void *argument);
KS_EXPORT void ks_trace_only(const char *const *modules, void *frame, int first_line);

/* The CUDA driver calls this while it initialises, if CUDA_INJECTION64_PATH names us. */
KS_EXPORT int InitializeInjection(void);
/* NVTX calls this at its first use, if NVTX_INJECTION64_PATH names us. */
KS_EXPORT int InitializeInjectionNvtx2(const void *(*get_table)(uint32_t id));
/* And this at the first use of each of its extensions. */
KS_EXPORT int InitializeInjectionNvtxExtension(const void *module);

#ifdef __cplusplus
}
#endif
