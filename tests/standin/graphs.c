/* Simulated graphs, with the callbacks that NVIDIA's headers describe. */
#include "records.h"

CUptiResult cuptiGetGraphNodeId(CUgraphNode node, uint64_t *id)
{
    *id = node->work.node;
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
    CUpti_ResourceData resource = {.resourceDescriptor = &graph};
    pthread_mutex_unlock(&sim_lock);
    sim_call_back(CUPTI_CB_DOMAIN_RESOURCE, what, &resource);
    pthread_mutex_lock(&sim_lock);
}

static CUgraph new_graph(void)
{
    static uint32_t last_id = 100;
    CUgraph graph = calloc(1, sizeof *graph);
    graph->id = ++last_id;
    return graph;
}

static void free_graph(CUgraph graph)
{
    for (CUgraphNode node; (node = graph->first); free(node))
        graph->first = node->next;
    free(graph);
}

void sim_begin_capture(CUstream stream) { stream->capture = new_graph(); }

CUgraph sim_end_capture(CUstream stream)
{
    CUgraph graph = stream->capture;
    for (CUstream joined = sim_streams; joined; joined = joined->next)
        if (joined->capture == graph)
            joined->capture = NULL;
    return graph;
}

CUgraphNode sim_add_node(CUgraph graph, struct work work)
{
    CUgraphNode node = calloc(1, sizeof *node);
    node->work = work;
    node->work.node = (uint64_t)graph->id << 32 | graph->count++;
    graph->last = *(graph->last ? &graph->last->next : &graph->first) = node;
    announce(CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED,
             (CUpti_GraphData){.graph = graph, .node = node});
    return node;
}

CUgraphExec sim_instantiate(CUgraph graph)
{
    CUgraph copy = new_graph();
    for (CUgraphNode original = graph->first; original; original = original->next) {
        CUgraphNode node = sim_add_node(copy, original->work);
        if (!sim_knobs.silent_clones)
            announce(CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED,
                     (CUpti_GraphData){.node = node, .originalNode = original});
    }
    announce(CUPTI_CBID_RESOURCE_GRAPHEXEC_CREATED,
             (CUpti_GraphData){.graph = graph, .graphExec = (CUgraphExec)copy});
    return (CUgraphExec)copy;
}

void sim_launch_graph(struct call *call, CUgraphExec executable, CUstream stream)
{
    for (CUgraphNode node = ((CUgraph)executable)->first; node; node = node->next)
        sim_submit(call, stream, node->work);
}

void sim_destroy_graph(CUgraph graph)
{
    announce(CUPTI_CBID_RESOURCE_GRAPH_DESTROY_STARTING, (CUpti_GraphData){.graph = graph});
    free_graph(graph);
}

void sim_destroy_executable(CUgraphExec executable)
{
    announce(CUPTI_CBID_RESOURCE_GRAPHEXEC_DESTROY_STARTING,
             (CUpti_GraphData){.graphExec = executable});
    free_graph((CUgraph)executable);
}
