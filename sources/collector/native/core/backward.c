/* Puts a span around each backward pass, which shows also while ops are not observed. As a builtin,
 * it adds no frame to the job's stack and is not seen by torch.compile. */
#include "spans.h"
#include "state.h"

static void *(*call)(void *function, void *arguments, void *keywords);
static const char *description;
static _Atomic int running;

/* `json` must live for good. */
KS_EXPORT void ks_describe_backward(const char *json) { description = json; }

KS_EXPORT void ks_use_call(void *(*python_call)(void *, void *, void *)) { call = python_call; }

KS_EXPORT void *ks_run_backward(void *original, void *arguments, void *keywords)
{
    struct ks_span span = {.key = (uintptr_t)&running,
                           .name = "kinestream.backward",
                           .json = description,
                           .sequence = -1,
                           .kind = KS_ANNOTATION,
                           .flags = KS_LIBRARY};
    /* Activation checkpointing runs passes inside the job's own. */
    bool is_open = !running++ && ks_begin(&span);
    void *result = call(original, arguments, keywords);
    if (is_open)
        ks_end(span.key);
    running--;
    return result;
}
