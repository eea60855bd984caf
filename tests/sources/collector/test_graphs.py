"""The work of a CUDA graph gets the op and the annotation of its capture."""

import json
import os
import signal
from collections import Counter

import pytest

from tests import standin
from tests.support import eventually


def test_sixty_graphs_of_real_ops_have_every_replayed_kernel_on_its_op_under_a_budget(
    on_cuda, kinestream
):
    script = """
        import time, kinestream, sim, torch
        value, graphs = torch.ones(4, device="cuda"), []
        while sim.is_observing():
            for _ in range(50):
                value.add_(1)
            time.sleep(0.01)
            kinestream.step()
        for size in range(60):
            graphs.append(torch.cuda.CUDAGraph())
            with kinestream.span(f"size {size}"), torch.cuda.graph(graphs[-1]):
                for _ in range(50):
                    value.mul_(value).neg_()
        for graph in graphs:
            with kinestream.span("request"):
                graph.replay()
        torch.cuda.synchronize()
    """
    job = on_cuda(script, "--budget", 0.01).succeeds()
    traces = job.traces()
    replayed = [one for one in traces.of("kernel") if "graph id" in one["args"]]
    assert len({one["args"]["graph node id"] for one in replayed}) == len(replayed) == 6000
    for at, kernel in enumerate(replayed):
        told = kernel["args"]
        op, functor = [("aten::mul_", "MulFunctor"), ("aten::neg_", "neg_kernel")][at % 2]
        assert functor in kernel["name"] and told["Op name"] in (op, op.removesuffix("_"))
        assert told["Linked at capture"]
        assert told["Annotation"] == f"size {at // 100}" and "External id" not in told
        assert told["graph id"] == told["graph node id"] >> 32
    fed = [
        one for one in traces.of("gpu_user_annotation") if one["end_ns"] > replayed[0]["start_ns"]
    ]
    assert [one["name"] for one in fed] == ["request"] * 60
    for source in (job.folder, *job.folder.glob("*Z")):
        ops = json.loads(kinestream("report", source, "--json", "--top", 50).succeeds().stdout)[
            "ops"
        ]
        assert {one["name"]: one["count"] for one in ops}[told["Op name"]] == 3000


@pytest.mark.parametrize(
    ("release", "silent_clones"), [("12.1", 0), (standin.NEWEST, 0), (standin.NEWEST, 1)]
)
def test_links_outlive_the_agent_and_a_node_that_was_not_seen_made_has_no_op(
    simulate, release, silent_clones
):
    script = f"""
        sim.set_knobs(silent_clones={silent_clones})
        with sim.annotation("instantiating"):
            with sim.Graph() as graph, sim.op("captured op"):
                sim.launch("in an op")
                sim.memset(64)
        with sim.Graph() as bare:
            sim.launch("in no op")
        sim.checkpoint()
        for one in (graph, bare):
            one.replay()
        sim.graph_launch("unseen", 1)
        sim.flush()
        sim.gpu.standin_update_graph(graph.executable)
        graph.replay(stream=8)
        sim.checkpoint()
    """
    job = simulate(script, release=release)
    job.line()
    eventually(lambda: job.metric("processes"))
    os.kill(job.agent_pid, signal.SIGKILL)
    eventually(lambda: job.metric("uncounted_losses_total", stage="agent"))
    viewer = job.viewer("kind=kernel,gpu_memset")
    job.tell()
    job.succeeds()
    work = viewer.until_end().activities()
    found = {one.name: (one.op, one.annotation) for one in work if one.tid == 7}
    assert found == {
        "in an op": ("captured op", "instantiating"),
        "Memset (Device)": ("captured op", "instantiating"),
        "in no op": (None, None),
        "unseen": (None, None),
    }
    assert all(one.metadata["graph node id"] >> 32 == one.metadata["graph id"] for one in work)
    if release != "12.1":  # which cannot name an executable
        assert Counter(one.op for one in work if one.tid == 8) == {None: 2}


@pytest.mark.parametrize("release", ["12.1", standin.NEWEST])
def test_a_query_that_is_not_ready_is_no_wait(simulate, release):
    script = """
        sim.gpu.standin_query_event(0)
        print(sim.gpu.standin_query_event(1))
        sim.gpu.standin_query_event(0)
    """
    job = simulate(script, release=release).succeeds()
    (sync,) = job.traces().of("cuda_sync")
    assert sync["args"]["correlation"] == int(job.stdout)
    assert job.traces().names("cuda_runtime") == ["cudaEventQuery"] * 3
