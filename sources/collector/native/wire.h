/* The bytes on the socket between collector and agent. ../frames.py mirrors this file.
 *
 * A job outlives an upgrade of its agent, so this only grows, and the agent sends what was added
 * later only to a collector that has shown that it knows it. */
#pragma once
#include <assert.h>
#include <stdint.h>

#define KS_MAGIC 0x4d54534bu /* "KSTM" */
#define KS_VERSION 1

#define KS_FRAME_RECORDS 32768
#define KS_FRAME_TEXTS 16384
#define KS_FRAME_TEXT_BYTES (1u << 20)
#define KS_TEXT_BYTES 65536
#define KS_LINK_NAME_BYTES 1024
#define KS_STACKS_BYTES (256u << 10)
#define KS_TEXT_IDS 65536 /* ids from here on are good for one frame only */

enum ks_frame_type {
    KS_FRAME_FACTS = 1,    /* "key=value\0" pairs; the first frame, and again on any change */
    KS_FRAME_SHIPMENT = 2, /* ks_shipment, records, text heads, text bytes */
    KS_FRAME_SETTINGS = 3, /* ks_settings, from the agent */
    KS_FRAME_ORDERS = 4,   /* ks_orders, from the agent */
    KS_FRAME_STACK_ORDERS = 5, /* ks_stack_orders, from the agent, if the facts have "python" */
    KS_FRAME_STACKS = 6,       /* ks_stacks and faulthandler's text, only in answer to those */
};

enum ks_kind {
    KS_CPU_OP = 1,
    KS_ANNOTATION = 2,
    KS_KERNEL = 4,
    KS_MEMCPY = 5,
    KS_MEMSET = 6,
    KS_RUNTIME = 7,
    KS_DRIVER = 8,
    KS_SYNC = 9,
    KS_OVERHEAD = 10,
    KS_INSTANT = 11,
    KS_COUNTER = 12,
    KS_PYTHON_GC = 13,
    KS_TURN = 15, /* its thread works for the annotation whose id is `value`; see core/turns.c */
    /* The rest describe other records and are not activities. */
    KS_EXTERNAL = 32,
    KS_CUDA_EVENT = 33,
    KS_THREAD_NAME = 34, /* `id` is its pthread_t, by which Python knows it */
    KS_STRETCH = 35, /* `value` is the chance with which its ops were observed; 0 if they were not */
    /* Beginning `id` ops took `value` nanoseconds. All other spans and marks have cost `start_ns`
     * since the last of these. */
    KS_TIMING = 36,
};

/* Bits of ks_settings.collect: one per kind, and switches. */
#define KS_BIT(kind) (1u << (kind))
#define KS_ANY_KIND 0xffffu
#define KS_EXTERNAL_CORRELATION KS_BIT(16)
#define KS_SHAPES KS_BIT(17)
#define KS_SAMPLED KS_BIT(18) /* ops are observed as ks_plan says */
#define KS_STACKS KS_BIT(19)

#define KS_ALWAYS 1000000 /* chances are in millionths */

enum ks_record_flag {
    KS_OPEN = 1,       /* still running at the watermark */
    KS_DETACHED = 2,   /* may pause, or end on another thread, so it encloses nothing */
    KS_FORCED = 4,     /* came out of a forced flush and may be unfinished */
    KS_COLLECTIVE = 8, /* its metadata belongs on its kernels too */
    KS_MID_STEP = 16,  /* a stretch at whose start an op may have been running unobserved */
    KS_SUSPENDED = 16, /* an annotation whose generator is, or may be, suspended */
    KS_IN_GRAPH = 32,  /* GPU work whose `origin` is its graph, and the top of `id` its node */
    KS_LIBRARY = 64,   /* an annotation that a library such as NCCL has put around its own call */
};

enum ks_shipment_flag {
    KS_COMPLETE = 1, /* ends a collection: the watermark and buffers_done hold */
    KS_GOODBYE = 2,
    KS_GPU_ON = 4,
    KS_CROWDED = 8, /* records come as fast as the agent takes them, and room is running out */
};

enum ks_drop {
    KS_DROP_MEMORY,
    KS_DROP_TRACER,
    KS_DROP_DISCONNECT,
    KS_DROP_DEPTH,
    KS_DROP_UNREADABLE,
    KS_DROP_REASONS,
};

enum ks_text_type {
    KS_TEXT_PLAIN,
    KS_TEXT_JSON,
    KS_TEXT_SYMBOL,
    KS_TEXT_API, /* u32 cbid, then the name */
    KS_TEXT_KERNEL,
    KS_TEXT_MEMCPY,
    KS_TEXT_MEMSET,
    KS_TEXT_SYNC,
    KS_TEXT_OVERHEAD,
};

struct ks_frame {
    uint32_t magic;
    uint16_t version, type;
    uint32_t size; /* of what follows */
};

enum ks_plan_flag {
    KS_BY_STEP = 1,       /* choose among whole steps, and not slices of time */
    KS_OBSERVES_SLOW = 2, /* observe the rest of a step that is overdue */
    KS_CAPTURING = 4,     /* observe everything, even while the queue fills */
};

struct ks_plan {
    uint32_t chance, flags;
    uint32_t overdue_ms; /* 0 for never */
    char step_end[116];  /* how the name of the annotation or mark that ends a step begins */
};

struct ks_settings {
    uint32_t collect;
    uint32_t backlog_mb;  /* 0 for the default */
    uint32_t serial;      /* echoed in shipments once in force */
};

struct ks_orders {
    uint32_t delivered_s; /* the sinks have all that ended before this time; 0 if not yet known */
    uint32_t is_last;     /* the agent is ending in order, and delivers all that it was sent */
    struct ks_plan plan;
};

enum ks_stack_flag {
    KS_TAKE_STACKS = 1,
    KS_TAKE_WITHOUT_GIL = 2, /* if an earlier order still waits for it */
};

struct ks_stack_orders {
    uint32_t flags;
    uint32_t reader; /* a pid that Yama is to let read this process, with its children; or 0 */
};

struct ks_stacks {
    int64_t time_ns, held_ns; /* when they were taken, and for how long that held the GIL */
};

struct ks_shipment {
    int64_t watermark_ns;     /* every span begun earlier has been sent, closed or open */
    int64_t oldest_buffer_ns; /* when CUPTI took the oldest buffer it still holds, or 0 */
    uint64_t dropped[KS_DROP_REASONS];
    uint32_t buffers_done; /* every CUPTI buffer with a lower number has been sent */
    uint32_t serial, flags, records, texts, text_bytes;
};

struct ks_record {
    int64_t start_ns, end_ns;
    uint64_t id;   /* a span's own id, or CUPTI's correlation id */
    int64_t value; /* op: sequence number; external: op id; copy: bytes; sync, event: event id */
    uint32_t name, detail; /* text ids; 0 is the empty text */
    uint32_t tid;          /* the stream, for GPU records */
    uint32_t origin;       /* backward op: the forward thread; CUPTI record: its buffer's number */
    int16_t device;
    uint8_t kind, flags;
    /* Work of a captured graph: the id of a text with its op, 0x1f and its annotation. That of a
     * collective begins with its metadata, between two 0x1e. */
    uint32_t link;
};

struct ks_text_head {
    uint32_t id, size, type;
};

/* What repeats from launch to launch travels as a text, and so is sent once. */
struct ks_place {
    uint32_t device, context, stream, graph; /* this and its node are 0 with KS_IN_GRAPH */
    uint64_t graph_node;
};

struct ks_kernel {
    struct ks_place place;
    int32_t grid[3], block[3];
    uint32_t shared_memory, registers;
};

struct ks_memcpy {
    struct ks_place place;
    uint64_t bytes;
    uint32_t copy_kind, source_kind, target_kind, is_peer, source_device, target_device;
};

struct ks_memset {
    struct ks_place place;
    uint64_t bytes;
    uint32_t memory_kind, unused;
};

struct ks_sync {
    uint32_t type, context;
};

static_assert(sizeof(struct ks_frame) == 12, "wire layout");
static_assert(sizeof(struct ks_orders) == 136, "wire layout");
static_assert(sizeof(struct ks_shipment) == 80, "wire layout");
static_assert(sizeof(struct ks_record) == 56, "wire layout");
static_assert(sizeof(struct ks_kernel) == 56, "wire layout");
static_assert(sizeof(struct ks_memcpy) == 56, "wire layout");
static_assert(sizeof(struct ks_memset) == 40, "wire layout");
