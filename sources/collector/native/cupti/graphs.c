#include "graphs.h"
#include "../core/enclosing.h"
#include "../core/sampler.h"
#include "load.h"

#include <stdio.h>

#define BUCKETS 1024
#define MAX_NODES (1u << 20)
#define LEAST_NODES 8
#define METADATA_BYTES 2048
#define NOT_CAPTURING 401 /* cudaErrorIllegalState. A capture that fails otherwise has ended */

enum call { BEGIN_CAPTURE, END_CAPTURE, UPDATE };

static const struct {
    int domain;
    uint32_t cbid;
    enum call call;
} calls[] = {
    {DOMAIN_RUNTIME, 315, BEGIN_CAPTURE}, {DOMAIN_RUNTIME, 316, BEGIN_CAPTURE},
    {DOMAIN_RUNTIME, 452, BEGIN_CAPTURE}, {DOMAIN_RUNTIME, 453, BEGIN_CAPTURE},
    {DOMAIN_RUNTIME, 319, END_CAPTURE},   {DOMAIN_RUNTIME, 320, END_CAPTURE},
    {DOMAIN_RUNTIME, 335, UPDATE},        {DOMAIN_DRIVER, 539, BEGIN_CAPTURE},
    {DOMAIN_DRIVER, 540, BEGIN_CAPTURE},  {DOMAIN_DRIVER, 720, BEGIN_CAPTURE},
    {DOMAIN_DRIVER, 721, BEGIN_CAPTURE},  {DOMAIN_DRIVER, 497, END_CAPTURE},
    {DOMAIN_DRIVER, 498, END_CAPTURE},    {DOMAIN_DRIVER, 696, UPDATE},
};
static const uint32_t resources[] = {GRAPH_DESTROYED, NODE_CREATED, EXECUTABLE_CREATED,
                                     EXECUTABLE_DESTROYED, NODE_CLONED};

/* A node's id is its graph's id, and below that its number. */
struct node {
    uint32_t number, link;
};

struct graph {
    struct graph *next;
    uint32_t id, count, capacity;
    bool is_destroyed;  /* it stays until its room is needed, as its records may yet come */
    struct node *nodes; /* in order of number */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct graph *graphs[BUCKETS];
static size_t node_count;
static _Atomic int captures; /* that are going on */

static struct graph *find(uint32_t id)
{
    struct graph *graph = graphs[id % BUCKETS];
    while (graph && graph->id != id)
        graph = graph->next;
    return graph;
}

static size_t place_of(const struct graph *graph, uint32_t number)
{
    size_t low = 0, high = graph->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (graph->nodes[middle].number < number)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void free_destroyed(const struct graph *spared)
{
    for (size_t at = 0; at < BUCKETS; at++) {
        for (struct graph **link = &graphs[at], *graph; (graph = *link);) {
            if (!graph->is_destroyed || graph == spared) {
                link = &graph->next;
                continue;
            }
            *link = graph->next;
            node_count -= graph->capacity;
            free(graph->nodes);
            free(graph);
        }
    }
}

static struct graph *with_room(uint32_t id)
{
    struct graph *graph = find(id);
    if (graph && graph->count < graph->capacity)
        return graph;
    size_t before = graph ? graph->capacity : 0, more = before / 4 + LEAST_NODES;
    if (node_count + more > MAX_NODES)
        free_destroyed(graph);
    if (node_count + more > MAX_NODES) {
        ks_set_fact("warning.graphs", "CUDA graphs have over a million nodes; new ones get no op");
        return NULL;
    }
    if (!graph && (graph = calloc(1, sizeof *graph))) {
        *graph = (struct graph){.next = graphs[id % BUCKETS], .id = id};
        graphs[id % BUCKETS] = graph;
    }
    struct node *nodes = graph ? realloc(graph->nodes, (before + more) * sizeof *nodes) : NULL;
    if (!nodes)
        return NULL;
    graph->nodes = nodes;
    graph->capacity += (uint32_t)more;
    node_count += more;
    return graph;
}

static void put(uint32_t graph_id, struct node node)
{
    struct graph *graph = with_room(graph_id);
    if (!graph)
        return;
    size_t at = place_of(graph, node.number);
    if (at == graph->count || graph->nodes[at].number != node.number)
        memmove(graph->nodes + at + 1, graph->nodes + at, (graph->count++ - at) * sizeof node);
    graph->nodes[at] = node;
}

uint32_t graphs_link_of(uint64_t node)
{
    pthread_mutex_lock(&lock);
    const struct graph *graph = find((uint32_t)(node >> 32));
    size_t at = graph ? place_of(graph, (uint32_t)node) : 0;
    bool is_known = graph && at < graph->count && graph->nodes[at].number == (uint32_t)node;
    uint32_t link = is_known ? graph->nodes[at].link : 0;
    pthread_mutex_unlock(&lock);
    return link;
}

/* The sequence number, which comes last, is that of the capture and of no replay. */
static char *print_metadata(char *end, const struct text *collective)
{
    const char *number = strstr(collective->bytes, ",\"Seq\":");
    size_t size = number ? (size_t)(number - collective->bytes) : collective->size - 1;
    if (size > METADATA_BYTES)
        return end;
    return end + sprintf(end, "\x1e%.*s}\x1e", (int)size, collective->bytes);
}

static uint32_t lasting_link(struct enclosing spans)
{
    char bytes[METADATA_BYTES + 2 * KS_LINK_NAME_BYTES + 8], *end = bytes;
    if (spans.collective)
        end = print_metadata(end, spans.collective);
    sprintf(end, "%.*s\x1f%.*s", KS_LINK_NAME_BYTES, spans.op ? spans.op->bytes : "",
            KS_LINK_NAME_BYTES, spans.annotation ? spans.annotation->bytes : "");
    struct text *text = text_of_string(KS_TEXT_PLAIN, bytes, !spans.annotation);
    uint32_t id = text ? text->id : 0;
    text_release(text);
    return id;
}

static uint32_t link_to_open_spans(void)
{
    struct enclosing spans = spans_around_capture();
    uint32_t link = spans.annotation ? lasting_link(spans) : 0;
    if (!link && spans.op) /* also if there is no room for another annotation */
        link = lasting_link((struct enclosing){.op = spans.op, .collective = spans.collective});
    text_release(spans.op);
    text_release(spans.annotation);
    text_release(spans.collective);
    return link;
}

static void note_node(void *handle, uint32_t link)
{
    uint64_t node;
    if (!link || cupti.GetGraphNodeId(handle, &node))
        return;
    pthread_mutex_lock(&lock);
    put((uint32_t)(node >> 32), (struct node){(uint32_t)node, link});
    pthread_mutex_unlock(&lock);
}

/* An executable's nodes keep their numbers, whether or not they are announced as clones. */
static void note_executable(const struct graph_data *data)
{
    uint32_t source_id, id;
    if (!cupti.GetGraphExecId || !data->graph || cupti.GetGraphId(data->graph, &source_id) ||
        cupti.GetGraphExecId(data->executable, &id))
        return;
    pthread_mutex_lock(&lock);
    const struct graph *source = find(id) ? NULL : find(source_id);
    for (size_t at = 0; source && !source->is_destroyed && at < source->count; at++)
        put(id, source->nodes[at]);
    pthread_mutex_unlock(&lock);
}

static void retire(int (*get_id)(void *, uint32_t *), void *handle, bool keeps_links)
{
    uint32_t id;
    if (!get_id || get_id(handle, &id))
        return;
    pthread_mutex_lock(&lock);
    struct graph *graph = find(id);
    if (graph) {
        graph->is_destroyed = true;
        graph->count *= keeps_links;
    }
    pthread_mutex_unlock(&lock);
}

static void on_resource(uint32_t cbid, const struct graph_data *data)
{
    uint64_t original;
    switch (cbid) {
    case NODE_CREATED: /* instantiating makes nodes too, in whatever is open then */
        note_node(data->node, captures > 0 ? link_to_open_spans() : 0);
        break;
    case NODE_CLONED:
        if (!cupti.GetGraphNodeId(data->original_node, &original))
            note_node(data->node, graphs_link_of(original));
        break;
    case EXECUTABLE_CREATED: note_executable(data); break;
    case GRAPH_DESTROYED: retire(cupti.GetGraphId, data->graph, true); break;
    case EXECUTABLE_DESTROYED: retire(cupti.GetGraphExecId, data->executable, true); break;
    }
}

/* A runtime call may or may not be followed by its driver call, so each level counts for itself. */
static void on_call(enum call call, const struct api_data *data)
{
    if (data->site != SITE_EXIT)
        return;
    if (call == UPDATE) /* its nodes now do what those of another graph do */
        retire(cupti.GetGraphExecId, *(void *const *)data->parameters, false);
    else if (call == BEGIN_CAPTURE && !*(const int *)data->result)
        sampler_insist(++captures > 0);
    else if (call == END_CAPTURE && captures > 0 && *(const int *)data->result != NOT_CAPTURING)
        sampler_insist(--captures > 0);
}

bool graphs_on_callback(int domain, uint32_t cbid, const void *data)
{
    if (domain == DOMAIN_RESOURCE) {
        on_resource(cbid, ((const struct resource_data *)data)->descriptor);
        return true;
    }
    for (size_t at = 0; at < COUNT(calls); at++) {
        if (calls[at].domain == domain && calls[at].cbid == cbid) {
            on_call(calls[at].call, data);
            return true;
        }
    }
    return false;
}

/* An older CUPTI refuses the calls that it does not know. */
void graphs_watch(void *subscriber)
{
    if (!cupti.GetGraphNodeId || !cupti.GetGraphId)
        return;
    for (size_t at = 0; at < COUNT(resources); at++)
        cupti.EnableCallback(true, subscriber, DOMAIN_RESOURCE, resources[at]);
    for (size_t at = 0; at < COUNT(calls); at++)
        cupti.EnableCallback(true, subscriber, calls[at].domain, calls[at].cbid);
}

void graphs_forget_after_fork(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    captures = 0;
}
