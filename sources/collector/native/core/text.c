#include "text.h"
#include "state.h"

#define SLOTS (2 * KS_TEXT_IDS)
#define TABLE_BYTES (6u << 20)
#define LOOSE_BYTES (4u << 20)

typedef _Atomic(struct text *) slot;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static slot slots[SLOTS], by_id[KS_TEXT_IDS];
static _Atomic size_t table_bytes, loose_bytes;
static _Atomic uint32_t table_count;

static uint32_t hash_of(uint32_t type, const char *bytes, size_t size)
{
    uint64_t hash = size + ((uint64_t)type << 32), word = 0;
    for (; size >= 8; bytes += 8, size -= 8) {
        memcpy(&word, bytes, 8);
        hash = (hash ^ word) * 0x9e3779b97f4a7c15u;
        hash ^= hash >> 32;
    }
    for (word = 0; size; size--)
        word = word << 8 | (uint8_t)*bytes++;
    return (uint32_t)((hash ^ word) * 0x9e3779b97f4a7c15u >> 32);
}

/* Returns the text, or NULL with `*empty` at the slot where it belongs. */
static struct text *find(uint32_t hash, uint32_t type, const void *bytes, size_t size, slot **empty)
{
    for (uint32_t at = hash;; at++) {
        *empty = &slots[at % SLOTS];
        struct text *text = atomic_load_explicit(*empty, memory_order_acquire);
        if (!text || (text->hash == hash && text->size == size && text->type == type &&
                      !memcmp(text->bytes, bytes, size)))
            return text;
    }
}

static struct text *make(uint32_t hash, uint32_t type, const void *bytes, size_t size)
{
    struct text *text = malloc(sizeof *text + size + 1);
    if (text) {
        *text = (struct text){.users = 1, .hash = hash, .size = (uint32_t)size, .type = type};
        memcpy(text->bytes, bytes, size);
        text->bytes[size] = 0;
    }
    return text;
}

/* Names such as "request 1234" never repeat. They may fill half of the table, and launch
 * configurations most of it, so that the precious ones, of ops and kernels, find room after weeks. */
static bool has_room(enum ks_text_type type, size_t size, bool precious)
{
    bool is_launch = type == KS_TEXT_KERNEL || type == KS_TEXT_MEMCPY || type == KS_TEXT_MEMSET;
    unsigned eighths = precious ? 8 : is_launch ? 7 : 4;
    return table_count + 1 < KS_TEXT_IDS / 8 * eighths &&
           table_bytes + size < TABLE_BYTES / 8 * eighths;
}

struct text *text_of(enum ks_text_type type, const void *bytes, size_t size, bool precious)
{
    uint32_t hash = hash_of(type, bytes, size);
    size_t cost = sizeof(struct text) + size;
    slot *empty;
    struct text *text = find(hash, type, bytes, size, &empty);
    if (!text && has_room(type, cost, precious)) {
        pthread_mutex_lock(&lock);
        text = find(hash, type, bytes, size, &empty);
        if (!text && has_room(type, cost, precious) && (text = make(hash, type, bytes, size))) {
            text->id = ++table_count;
            table_bytes += cost;
            by_id[text->id] = text;
            atomic_store_explicit(empty, text, memory_order_release);
        }
        pthread_mutex_unlock(&lock);
    }
    if (!text && loose_bytes < LOOSE_BYTES && (text = make(hash, type, bytes, size))) {
        size_t before = atomic_fetch_add(&loose_bytes, cost);
        if (before < LOOSE_BYTES / 4 && before + cost >= LOOSE_BYTES / 4)
            ship_soon();
    }
    return text;
}

struct text *text_of_string(enum ks_text_type type, const char *string, bool precious)
{
    return text_of(type, string, strnlen(string, KS_TEXT_BYTES), precious);
}

/* Comparing is cheaper than hashing. The address alone proves nothing: after a module is
 * reloaded, or a string freed, it can hold another name. */
struct text *text_of_name(enum ks_text_type type, const char *name, struct name_cache *cache)
{
    struct text **cached = &cache->texts[((uintptr_t)name * 0x9e3779b97f4a7c15u) >> 55];
    if (*cached && !strcmp((*cached)->bytes, name))
        return *cached;
    struct text *text = text_of_string(type, name, true);
    if (text && text->id)
        *cached = text;
    return text;
}

struct text *text_with_id(uint32_t id) { return by_id[id]; }

struct text *text_share(struct text *text)
{
    if (text && !text->id)
        text->users++;
    return text;
}

void text_release(struct text *text)
{
    if (text && !text->id && --text->users == 0) {
        loose_bytes -= sizeof *text + text->size;
        free(text);
    }
}

/* The table stays: a text is published in one store, and the child's connection has a new number.
 */
void text_forget_after_fork(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    loose_bytes = 0;
}
