/* The op and the annotation around work that is being captured in a graph. */
#pragma once
#include "queue.h"

/* What a CUDA call on this thread is in. Any may be NULL, and the caller releases them. */
struct enclosing {
    struct text *op, *annotation;
    struct text *collective; /* the op's metadata, if it is one */
};
/* For work that is being captured, and so will run again when these have long ended. */
struct enclosing spans_around_capture(void);
