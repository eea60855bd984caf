/* Puts a span around each backward pass, which shows also while ops are not observed. As a builtin,
 * it adds no frame to the job's stack and is not seen by torch.compile. */
#include "spans.h"
#include "state.h"

static void *(*call)(void *function, void *arguments, void *keywords);
static void *(*item_of)(void *dictionary, const char *key);
static void *python_false;
static _Atomic bool has_optimizer;
static _Atomic int running;

KS_EXPORT void ks_expect_optimizer(void) { has_optimizer = true; }

KS_EXPORT void ks_watch_backward(void *(*python_call)(void *, void *, void *),
                                 void *(*python_item_of)(void *, const char *), void *false_object)
{
    call = python_call, item_of = python_item_of, python_false = false_object;
}

/* torch.autograd.grad() returns its gradients, and leaves none for an optimizer. */
static const char *description_of(void *keywords)
{
    if (keywords && item_of(keywords, "accumulate_grad") == python_false)
        return has_optimizer ? "{\"Returns gradients\":true}"
                             : "{\"Returns gradients\":true,\"Without optimizer\":true}";
    return has_optimizer ? NULL : "{\"Without optimizer\":true}";
}

KS_EXPORT void *ks_run_backward(void *original, void *arguments, void *keywords)
{
    struct ks_span span = {.key = (uintptr_t)&running,
                           .name = "kinestream.backward",
                           .json = description_of(keywords),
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
