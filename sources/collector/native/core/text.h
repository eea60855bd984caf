/* Interned names and launch details. The table only grows, so reading it needs no lock. */
#pragma once
#include "base.h"

struct text {
    uint32_t id;            /* 0 when the table was full: then counted, and sent with each use */
    uint32_t sent_to;       /* the connection that knows it; only the shipper touches this */
    _Atomic uint32_t users; /* only when id is 0 */
    uint32_t hash, size, type;
    char bytes[];
};

/* Returns NULL when memory is used up. Release the result with text_release. */
struct text *text_of(enum ks_text_type type, const void *bytes, size_t size, bool precious);
struct text *text_of_string(enum ks_text_type type, const char *string, bool precious);
/* For names that mostly come again at the same address. One thread at a time may use a cache. */
struct name_cache {
    struct text *texts[512];
};
struct text *text_of_name(enum ks_text_type type, const char *name, struct name_cache *cache);
/* NULL for the id 0. */
struct text *text_with_id(uint32_t id);
struct text *text_share(struct text *text);
void text_release(struct text *text);
void text_forget_after_fork(void);
