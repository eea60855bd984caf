/* Stream capture, with the callbacks that NVIDIA's headers describe. */
#include "state.h"

struct CUgraphNode_st {
    uint64_t id;
    struct work work;
};

struct CUgraph_st {
    uint32_t id, count;
    struct CUgraphNode_st *nodes;
};

static CUgraph captured;
static uint32_t last_graph_id = 100;

CUptiResult cuptiGetGraphNodeId(CUgraphNode node, uint64_t *id)
{
    *id = node->id;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetGraphId(CUgraph graph, uint32_t *id)
{
    *id = graph->id;
    return CUPTI_SUCCESS;
}

#if CUPTI_API_VERSION >= 21
CUptiResult cuptiGetGraphExecId(CUgraphExec executable, uint32_t *id)
{
    return cuptiGetGraphId((CUgraph)executable, id);
}
#endif

static void announce(CUpti_CallbackIdResource what, CUpti_GraphData graph)
{
    call_back(CUPTI_CB_DOMAIN_RESOURCE, what, &(CUpti_ResourceData){.resourceDescriptor = &graph});
}

/* The runtime calls the driver, and both call back on entry and on exit. */
static void call_api(uint32_t runtime, uint32_t driver, const void *parameters)
{
    int result = 0;
    CUpti_CallbackData data = {.functionParams = parameters, .functionReturnValue = &result};
    call_back(CUPTI_CB_DOMAIN_RUNTIME_API, runtime, &data);
    call_back(CUPTI_CB_DOMAIN_DRIVER_API, driver, &data);
    data.callbackSite = CUPTI_API_EXIT;
    call_back(CUPTI_CB_DOMAIN_DRIVER_API, driver, &data);
    call_back(CUPTI_CB_DOMAIN_RUNTIME_API, runtime, &data);
}

static CUgraph new_graph(void)
{
    CUgraph graph = calloc(1, sizeof *graph);
    graph->id = ++last_graph_id;
    return graph;
}

static CUgraphNode add_node(CUgraph graph, struct work work)
{
    graph->nodes = realloc(graph->nodes, (graph->count + 1) * sizeof *graph->nodes);
    CUgraphNode node = &graph->nodes[graph->count];
    *node = (struct CUgraphNode_st){(uint64_t)graph->id << 32 | graph->count++, work};
    announce(CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED, (CUpti_GraphData){.graph = graph, .node = node});
    return node;
}

bool capture(struct work work) { return captured && add_node(captured, work); }

void standin_begin_capture(void)
{
    captured = new_graph();
    call_api(CUPTI_RUNTIME_TRACE_CBID_cudaStreamBeginCapture_v10000,
             CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCapture_v2, NULL);
}

/* As PyTorch does: it ends the capture, instantiates the graph and destroys the original. */
void *standin_end_capture(void)
{
    CUgraph original = captured, copy = new_graph();
    CUpti_GraphData both = {.graph = original, .graphExec = (CUgraphExec)copy};
    captured = NULL;
    call_api(CUPTI_RUNTIME_TRACE_CBID_cudaStreamEndCapture_v10000,
             CUPTI_DRIVER_TRACE_CBID_cuStreamEndCapture, NULL);
    for (uint32_t at = 0; at < original->count; at++) {
        CUgraphNode node = add_node(copy, original->nodes[at].work);
        if (!knobs.silent_clones)
            announce(CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED,
                     (CUpti_GraphData){.node = node, .originalNode = &original->nodes[at]});
    }
    announce(CUPTI_CBID_RESOURCE_GRAPHEXEC_CREATED, both);
    announce(CUPTI_CBID_RESOURCE_GRAPH_DESTROY_STARTING, both);
    free(original->nodes);
    free(original);
    return copy;
}

void standin_update_graph(void *executable)
{
    call_api(CUPTI_RUNTIME_TRACE_CBID_cudaGraphExecUpdate_v10020,
             CUPTI_DRIVER_TRACE_CBID_cuGraphExecUpdate_v2, &executable);
}

bool graph_node_at(void *executable, uint32_t at, uint64_t *id, struct work *work)
{
    CUgraph graph = executable;
    if (at >= graph->count)
        return false;
    *id = graph->nodes[at].id;
    *work = graph->nodes[at].work;
    return true;
}
