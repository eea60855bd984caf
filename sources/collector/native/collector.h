/* What the collector exports to the job's Python code and to the PyTorch observer. */
#pragma once
#include <stdint.h>
#include <wchar.h>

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

struct ks_allocator {
    int64_t allocated, reserved, retries;
};
/* Fills in up to `most` devices, and returns how many. */
typedef int ks_allocator_reader(struct ks_allocator *devices, int most);

/* Start shipping to $KINESTREAM_AGENT_SOCKET. Returns 0 if that is not set. Safe to repeat. */
KS_EXPORT int ks_start(void);
/* Ship what has been collected, waiting a bounded time for the agent to take it. */
KS_EXPORT void ks_flush(void);
/* ks_flush for a process that is about to exec, or to exit without running its handlers. */
KS_EXPORT void ks_farewell(void);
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
/* Record an instant or a counter sample. */
KS_EXPORT void ks_point(int kind, const char *name, const char *json);
/* Mark the end of a step, whichever kinds are collected, unless none is. */
KS_EXPORT void ks_step(const char *json);
/* The same for a server's model step, which counts only while nothing else makes steps. */
KS_EXPORT void ks_model_step(const char *json);
KS_EXPORT void ks_name_thread(const char *name);
/* An entry for Python's gc.callbacks. */
KS_EXPORT void ks_python_gc(const wchar_t *phase, void *info);

/* The CUDA driver calls this while it initialises, if CUDA_INJECTION64_PATH names us. */
KS_EXPORT int InitializeInjection(void);
/* NVTX calls this at its first use, if NVTX_INJECTION64_PATH names us. */
KS_EXPORT int InitializeInjectionNvtx2(const void *(*get_table)(uint32_t id));
/* And this at the first use of each of its extensions. */
KS_EXPORT int InitializeInjectionNvtxExtension(const void *module);

#ifdef __cplusplus
}
#endif
