"""What NCCL's kernels and ranges are taken for."""

import json

import kinestream as api
import pytest

from tests import standin
from tests.support import eventually

FIELDS = "Collective name", "In msg nelems", "Out msg nelems", "dtype", "Group size"
PEERS = "Dst Rank", "Src Rank", "Dst Ranks", "Src Ranks"

# Three ranks. Ranks 2 and 0 also form a group, where a peer's place is not its rank.
CALLS = """
    import itertools, ranks, sampled, torch, torch.distributed as dist
    import torch.distributed._functional_collectives as functional
    from ranks import ones

    def batch(*calls):
        for work in dist.batch_isend_irecv([dist.P2POp(*call) for call in calls]):
            work.wait()

    def main(rank):
        pair, device = dist.new_group([0, 2]), torch.device("cuda", rank)
        after, before = (rank + 1) % 3, (rank - 1) % 3
        if {is_sampled}:
            sampled.until_unobserved_step()
        with dist._coalescing_manager(device=device):
            dist.all_gather_single(ones(30), ones(10))
            dist.all_gather_single(ones(60), ones(20))
        with dist._coalescing_manager(device=device):
            dist.broadcast(ones(5), 0)
            dist.broadcast(ones(3, torch.float64), 0)
        functional.all_reduce(ones(7), "sum", dist.group.WORLD) + 1
        dist.all_reduce(ones(1 << 33, torch.uint8))
        batch((dist.isend, ones(8), after), (dist.irecv, ones(8), before))
        both_ways = itertools.product((dist.isend, dist.irecv), (after, before))
        batch(*((call, ones(4), peer) for call, peer in both_ways))
        if rank != 1:
            batch((dist.irecv if rank else dist.isend, ones(9), 2 - rank, pair))
            (dist.send if rank else dist.recv)(ones(6), 2 - rank, pair)

    ranks.run(main, 3)
"""


def communication_of(traces, device):
    kernels = [one for one in traces.of("kernel") if "nccl" in one["name"]]
    own = [one["args"] for one in kernels if one["args"]["device"] == device]
    return sorted(own, key=lambda one: one["correlation"])


@pytest.mark.parametrize("is_sampled", [False, True])
def test_every_kernel_has_its_collective_group_size_and_peers(on_cuda, is_sampled):
    options = ["--budget", 0.01] * is_sampled
    job = on_cuda(CALLS.format(is_sampled=is_sampled), *options).succeeds()
    kernels = communication_of(job.traces(), device=0)
    described = [
        (*map(one.get, FIELDS), {key: one[key] for key in PEERS if key in one}) for one in kernels
    ]
    assert described == [
        ("allgather_into_tensor_coalesced", 30, 90, "Float", 3, {}),
        ("broadcast", 44, 44, "Byte", 3, {}),
        ("allreduce", 7, 7, "Float", 3, {}),
        ("allreduce", 1 << 33, 1 << 33, "Byte", 3, {}),
        ("sendrecv", 8, 8, "Float", 3, {"Dst Rank": 1, "Src Rank": 2}),
        ("sendrecv", 8, 8, "Float", 3, {"Dst Ranks": [1, 2], "Src Ranks": [1, 2]}),
        ("send", 9, 9, "Float", 2, {"Dst Rank": 2}),
        ("recv", 6, 6, "Float", 2, {"Src Rank": 2}),
    ]
    assert [one["Process Group Ranks"] for one in kernels] == ["[0, 1, 2]"] * 6 + ["[0, 2]"] * 2
    assert is_sampled or {one["Op name"] for one in kernels} == {"record_param_comms"}
    (ranks,) = api.report(job.folder)["jobs"]
    assert ranks["matched"] == 4
    # They were forked after `import torch`.
    assert "no PyTorch ops" not in job.stderr and "torch 2.13" not in job.stderr


def test_a_captured_collective_has_its_metadata_in_each_replay_and_shows_a_straggler(on_cuda):
    script = """
        import time, kinestream, ranks, torch, torch.distributed as dist
        def main(rank):
            values, graph = ranks.ones(1000), torch.cuda.CUDAGraph()
            gathered = ranks.ones(2000)
            with kinestream.span("decode"), torch.cuda.graph(graph):
                dist.all_reduce(values * 2)
                with dist._coalescing_manager(device=values.device):
                    dist.all_gather_single(gathered, values)
            for _ in range(30):
                time.sleep(0.1 * rank)
                graph.replay()
                torch.cuda.synchronize()
                kinestream.step()
        ranks.run(main)
    """
    job = on_cuda(script).succeeds()
    kernels = communication_of(job.traces(), device=0)
    assert [tuple(map(one.get, FIELDS)) for one in kernels] == 30 * [
        ("allreduce", 1000, 1000, "Float", 2),
        ("allgather_into_tensor_coalesced", 1000, 2000, "Float", 2),
    ]
    assert {(one["Annotation"], one["Process Group Name"]) for one in kernels} == {("decode", "0")}
    assert not any("Seq" in one for one in kernels)  # it would be the same in each replay
    (ranks,) = api.report(job.folder)["jobs"]
    assert ranks["matched"] == 60 and [one["rank"] for one in ranks["stragglers"]] == [1]
    assert not ranks["lacks_sequence"] and "torch 2.13" not in job.stderr
    (later,) = api.report(job.folder, steps="10-20")["jobs"]
    assert later["matched"] and not later["lacks_sequence"]


def test_a_communicators_range_in_the_real_libnccl_ends_and_a_checkpoint_is_no_hang(
    simulate, cuda_build
):
    script = f"""
        import ctypes, select
        nccl = ctypes.CDLL("{standin.cuda_packages()}/nvidia/nccl/lib/libnccl.so.2")
        # Zeroed memory behind each pointer is enough for a call that is only queued in a group.
        zeros = ctypes.create_string_buffer(1 << 20)
        communicator = (ctypes.c_void_p * (1 << 20))(*[ctypes.addressof(zeros)] * (1 << 20))
        nccl.ncclGroupStart()
        nccl.ncclCommFinalize(communicator)
        for _ in range(8):
            with sim.annotation("Optimizer.step#SGD.step"):
                pass
            sim.launch("later")
        sim.flush()
        while not select.select([0], [], [], 0.01)[0]:
            with open("checkpoint", "wb") as file:
                file.write(bytes(1 << 20))
    """
    job = simulate(script, "--hang-seconds", 1, "--observer", "jsonl")
    eventually(lambda: job.metric("gpu_idle_seconds_total") > 4 or "hung" in job.stderr)
    job.tell()
    traces = job.succeeds().traces()
    (finalize,) = traces.of("library_range", name="ncclCommFinalize")
    assert finalize["args"]["domain"] == "NCCL" and "unfinished" not in finalize["args"]
    assert finalize["end_ns"] < traces.of("kernel")[0]["start_ns"]
    assert [one["args"].get("Annotation") for one in traces.of("kernel")] == [None] * 8
    events = map(json.loads, (job.folder / "events.jsonl").read_text().splitlines())
    assert [one for one in events if one["type"] == "incident"] == []


def test_the_ranges_of_cccl_leave_a_kernel_to_the_users_span(on_cuda):
    script = """
        import kinestream, torch
        values = torch.ones(1 << 16, device="cuda")
        with kinestream.span("ranking"):
            values.sort(), values.cumsum(0)
        torch.cuda.synchronize()
    """
    job = on_cuda(script).succeeds()
    traces = job.traces()
    assert {one["args"]["domain"] for one in traces.of("library_range")} == {"CCCL"}
    assert {one["args"].get("Annotation") for one in traces.of("kernel")[1:]} == {"ranking"}
    assert [one["name"] for one in api.report(job.folder)["spans"]] == ["ranking"]
