/* NVTX injection: ranges and marks, with no GPU and no CUPTI. The types mirror NVTX 3's. */
#include "../core/spans.h"
#include "../core/state.h"

#include <math.h>
#include <stdio.h>
#include <strings.h>

#define NAME_BYTES 4096
#define MAX_DOMAIN_BYTES 128
/* A registered string must last for ever. This is for those that find the text table full. */
#define REGISTERED_BYTES (4u << 20)
#define MALLOC_BYTES 24

enum { TABLE_OF_CALLBACKS = 1, MODULE_CORE = 1, MODULE_CORE2 = 5 };
enum { EXTENSION_PAYLOADS = 2, SLOT_PUSH = 3, SLOT_POP = 4, SLOT_END = 6 };
enum { MESSAGE_ASCII = 1, MESSAGE_WIDE, MESSAGE_REGISTERED };
enum { PAYLOAD_U64 = 1, PAYLOAD_I64, PAYLOAD_DOUBLE, PAYLOAD_U32, PAYLOAD_I32, PAYLOAD_FLOAT };

typedef void (*function)(void);

struct callbacks {
    size_t size;
    int (*get_module)(int module, function ***table, unsigned *count);
};

struct extension {
    uint16_t nvtx_version, size, id, compatibility;
    size_t segment_count;
    const struct {
        size_t id, slot_count;
        function *slots;
    } *segments;
};

struct attributes {
    uint16_t version, size;
    uint32_t category;
    int32_t colour_type;
    uint32_t colour;
    int32_t payload_type, reserved;
    union {
        uint64_t u64;
        int64_t i64;
        double f64;
        uint32_t u32;
        int32_t i32;
        float f32;
    } payload;
    int32_t message_type;
    const void *message;
};

/* Our handle for a domain or a registered string is its text. */
struct event {
    const char *name, *json;
    char narrowed[NAME_BYTES], members[6 * MAX_DOMAIN_BYTES + 128];
};

static const char *narrow(const wchar_t *wide, char *bytes)
{
    char *end = bytes;
    for (; wide && *wide && end < bytes + NAME_BYTES - 5; wide++) {
        uint32_t code = (uint32_t)*wide & 0x1fffff;
        int more = (code > 0x7f) + (code > 0x7ff) + (code > 0xffff);
        *end++ = (char)(more ? 0xff80u >> more | code >> 6 * more : code);
        while (more--)
            *end++ = (char)(0x80 | (code >> 6 * more & 0x3f));
    }
    *end = 0;
    return bytes;
}

static char *print_payload(char *end, const struct attributes *given)
{
    int type = given->payload_type;
    if (type == PAYLOAD_U64 || type == PAYLOAD_U32)
        return end + sprintf(end, ",\"payload\":%llu",
                             type == PAYLOAD_U32 ? given->payload.u32
                                                 : (unsigned long long)given->payload.u64);
    if (type == PAYLOAD_I64 || type == PAYLOAD_I32)
        return end +
               sprintf(end, ",\"payload\":%lld",
                       type == PAYLOAD_I32 ? given->payload.i32 : (long long)given->payload.i64);
    if (type != PAYLOAD_DOUBLE && type != PAYLOAD_FLOAT)
        return end;
    double number = type == PAYLOAD_FLOAT ? given->payload.f32 : given->payload.f64;
    end = stpcpy(end, ",\"payload\":");
    if (!isfinite(number))
        return stpcpy(end, isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity");
    char *digits = end;
    end += sprintf(end, "%.16e", number);
    digits[1 + (*digits == '-')] = '.'; /* whatever the job's locale puts there */
    return end;
}

static void read_event(struct event *event, const char *domain, const struct attributes *given)
{
    char *end = event->members;
    event->name = "";
    if (domain) {
        end = stpcpy(end, ",\"domain\":\"");
        for (size_t at = 0; domain[at] && at < MAX_DOMAIN_BYTES; at++) {
            if ((uint8_t)domain[at] < ' ' || domain[at] == '"' || domain[at] == '\\')
                end += sprintf(end, "\\u%04x", (unsigned)domain[at]);
            else
                *end++ = domain[at];
        }
        *end++ = '"';
    }
    if (given && given->size >= sizeof *given) {
        if (given->message_type == MESSAGE_WIDE)
            event->name = narrow(given->message, event->narrowed);
        else if (given->message && (given->message_type == MESSAGE_ASCII ||
                                    given->message_type == MESSAGE_REGISTERED))
            event->name = given->message;
        if (given->category)
            end += sprintf(end, ",\"category\":%u", given->category);
        end = print_payload(end, given);
    }
    event->json = end > event->members ? event->members : NULL;
    strcpy(end, "}");
    event->members[0] = '{';
}

/* NVIDIA's libraries wrap their own calls in ranges, each in a domain of its name. */
static uint8_t flags_of(const char *domain)
{
    static const char *const libraries[] = {
        "NCCL", "CCCL", "NVSHMEM", "cuBLAS", "cuBLASLt", "cuDNN", "cuFile", "cuSOLVER", "cuSPARSE",
    };
    for (size_t at = 0; domain && at < COUNT(libraries); at++)
        if (!strcasecmp(domain, libraries[at]))
            return KS_LIBRARY;
    return 0;
}

/* Each domain has a stack of its own on each thread. No other span has an odd key. */
static uintptr_t stack_key(const char *domain) { return (uintptr_t)domain << 2 | 1; }
static uintptr_t range_key(uint64_t range) { return (uintptr_t)range << 2 | 3; }

static void domain_mark(const char *domain, const struct attributes *given)
{
    struct event event;
    read_event(&event, domain, given);
    ks_point(KS_INSTANT, event.name, event.json);
}

static uint64_t domain_start(const char *domain, const struct attributes *given)
{
    static _Atomic uint64_t ranges;
    uint64_t range = ++ranges;
    struct event event;
    read_event(&event, domain, given);
    uint8_t flags = KS_DETACHED | flags_of(domain);
    struct ks_span span = {range_key(range), event.name, event.json, -1, 0, KS_ANNOTATION, flags};
    return ks_begin(&span) ? range : 0;
}

static void end_range(uint64_t range)
{
    if (range)
        ks_end(range_key(range));
}

static int domain_push(const char *domain, const struct attributes *given)
{
    struct event event;
    read_event(&event, domain, collecting(KS_BIT(KS_ANNOTATION)) ? given : NULL);
    return spans_push(stack_key(domain), event.name, event.json, flags_of(domain));
}

static int domain_pop(const char *domain) { return spans_pop(stack_key(domain)); }

static const char *keep(const char *string)
{
    static _Atomic size_t kept_bytes;
    struct text *text = text_of_string(KS_TEXT_PLAIN, string ? string : "", false);
    if (text && text->id)
        return text->bytes;
    bool fits = text && (kept_bytes += text->size + MALLOC_BYTES) < REGISTERED_BYTES;
    const char *copy = fits ? strdup(text->bytes) : NULL;
    text_release(text);
    static atomic_flag has_warned = ATOMIC_FLAG_INIT;
    if (!copy && !atomic_flag_test_and_set(&has_warned))
        ks_set_fact("warning.nvtx",
                    "the job has registered too many NVTX strings, and new ones lose "
                    "their names; put what varies in the payload");
    return copy ? copy : "(too many NVTX strings)";
}

#define NAMED(type, text)                                                                          \
    (&(struct attributes){.size = sizeof(struct attributes), .message_type = type, .message = text})
#define NARROWED(wide) narrow(wide, (char[NAME_BYTES]){0})

static void mark_ex(const struct attributes *given) { domain_mark(NULL, given); }
static void mark_a(const char *name) { mark_ex(NAMED(MESSAGE_ASCII, name)); }
static void mark_w(const wchar_t *name) { mark_ex(NAMED(MESSAGE_WIDE, name)); }
static uint64_t start_ex(const struct attributes *given) { return domain_start(NULL, given); }
static uint64_t start_a(const char *name) { return start_ex(NAMED(MESSAGE_ASCII, name)); }
static uint64_t start_w(const wchar_t *name) { return start_ex(NAMED(MESSAGE_WIDE, name)); }
static int push_ex(const struct attributes *given) { return domain_push(NULL, given); }
static int push_a(const char *name) { return push_ex(NAMED(MESSAGE_ASCII, name)); }
static int push_w(const wchar_t *name) { return push_ex(NAMED(MESSAGE_WIDE, name)); }
static int pop(void) { return domain_pop(NULL); }
static void domain_end(const char *domain, uint64_t range) { (void)domain, end_range(range); }
static const char *register_a(const char *domain, const char *text)
{
    return (void)domain, keep(text);
}
static const char *register_w(const char *domain, const wchar_t *text)
{
    return register_a(domain, NARROWED(text));
}
static const char *create_a(const char *name) { return name && *name ? keep(name) : NULL; }
static const char *create_w(const wchar_t *name) { return create_a(NARROWED(name)); }

static void name_thread_a(uint32_t tid, const char *name)
{
    if (name && (tid == (uint32_t)syscall(SYS_gettid) || tid == (uint32_t)pthread_self()))
        ks_name_thread(name);
}

static void name_thread_w(uint32_t tid, const wchar_t *name) { name_thread_a(tid, NARROWED(name)); }

static bool fill(const struct callbacks *callbacks, int module, const function *ours, size_t count)
{
    function **table;
    unsigned size;
    if (!callbacks->get_module(module, &table, &size))
        return false;
    for (size_t at = 0; at < count && at < size; at++)
        if (ours[at] && table[at])
            *table[at] = ours[at];
    return true;
}

/* Called once by each library in the job that has its own copy of NVTX. */
int InitializeInjectionNvtx2(const void *(*get_table)(uint32_t id))
{
#define F (function)
    static const function core[] = {
        [1] = F mark_ex, F mark_a,  F mark_w, F start_ex, F start_a, F start_w,
        F end_range,     F push_ex, F push_a, F push_w,   F pop,     [14] = F name_thread_a,
        F name_thread_w,
    };
    static const function core2[] = {
        [1] = F domain_mark, F domain_start, F domain_end, F domain_push, F domain_pop,
        [10] = F register_a, F register_w,   F create_a,   F create_w,
    };
    const struct callbacks *callbacks = get_table(TABLE_OF_CALLBACKS);
    return callbacks && ks_start() && fill(callbacks, MODULE_CORE, core, COUNT(core)) &&
           fill(callbacks, MODULE_CORE2, core2, COUNT(core2));
}

/* Such a range has its name in a payload, which only its schema explains. It keeps its place. */
static int push_payloads(const char *domain, const void *payloads, size_t count)
{
    return (void)payloads, (void)count, spans_push(stack_key(domain), NULL, NULL, 0);
}

static int pop_payloads(const char *domain, const void *payloads, size_t count)
{
    return (void)payloads, (void)count, domain_pop(domain);
}

static void end_payloads(const char *domain, uint64_t range, const void *payloads, size_t count)
{
    (void)payloads, (void)count, domain_end(domain, range);
}

/* A range that the core has opened can be closed by the extension for payloads, as NCCL's are. */
int InitializeInjectionNvtxExtension(const void *module)
{
    const struct extension *extension = module;
    if (extension->id == EXTENSION_PAYLOADS && extension->segment_count &&
        extension->segments->slot_count > SLOT_END) {
        function *slots = extension->segments->slots;
        slots[SLOT_PUSH] = F push_payloads;
        slots[SLOT_POP] = F pop_payloads;
        slots[SLOT_END] = F end_payloads;
    }
    return ks_start();
}
