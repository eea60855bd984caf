"""What a report makes of shapes, collectives, memory events and the longest calls."""

import gzip
import json
from collections import Counter

import kinestream
import pytest
from kinestream.stream.analysis.model.flops import flops_of
from kinestream.stream.analysis.tables.classify import collective_name, kernel_class

from tests.support import shared
from tests.traces import Trace


def test_flops_and_peak_memory_are_those_of_pytorchs_own_profiler(tmp_path):
    import torch

    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True)
    inputs, stack = torch.randn(3, 10, 32), torch.randn(5, 6, 6)
    with torch.profiler.profile(
        record_shapes=True, with_flops=True, profile_memory=True
    ) as profile:
        layer(inputs).sum().backward()
        torch.baddbmm(torch.bmm(stack, stack), stack, stack)
        kept = torch.ones(1 << 20), torch.zeros(1 << 19)
        del kept
    profile.export_chrome_trace(str(tmp_path / "t.json"))
    report = kinestream.report(tmp_path / "t.json", top=1000)

    products, ours = [f"aten::{one}" for one in ("mm", "addmm", "bmm", "baddbmm")], Counter()
    for one in report["shapes"]:
        ours[one["name"]] += one["flops"] or 0
    theirs = {one.key: one.flops for one in profile.key_averages()}
    assert {op: ours[op] for op in products} == {op: theirs[op] for op in products}
    # 3 x 4 heads of 10 x 10 scores, each with two products of length 8.
    assert ours["aten::_scaled_dot_product_flash_attention_for_cpu"] == 12 * 100 * 2 * 2 * 8
    (peak,) = report["processes"][0]["memory"]
    assert [(one["name"], one["bytes"]) for one in peak["ops"][:2]] == [
        ("aten::ones", 4 << 20),
        ("aten::zeros", 2 << 20),
    ]
    assert peak["bytes"] == sum(one["bytes"] for one in peak["ops"])


def test_attention_is_counted_as_pytorchs_flop_counter_does_and_halved_if_causal():
    from kinestream.stream.analysis.model.flops import _ATTENTION
    from torch import ops
    from torch.utils import flop_counter

    query, key = [2, 8, 100, 64], [2, 8, 300, 64]
    forward = flop_counter.sdpa_flop_count(query, key, key)
    backward = flop_counter.sdpa_backward_flop_count(query, query, key, key)
    for op, (causal_at, heads_first) in _ATTENTION.items():
        names = [one.name for one in getattr(ops.aten, op).default._schema.arguments]
        assert names[causal_at] in ("is_causal", "custom_mask_type")
        dims = [query] * names.index("query") + [query, key, key]
        dims = dims if heads_first else [[b, tokens, h, size] for b, h, tokens, size in dims]
        assert flops_of(f"aten::{op}", dims, None) == (backward if "backward" in op else forward)
    op = "aten::scaled_dot_product_attention"
    assert 2 * flops_of(op, [key] * 3, True) == flops_of(op, [key] * 3, False)


@pytest.mark.parametrize(
    "dims", [7, [7], [[1, "x"], None], [[2, 2]], [[-1, 2], [2, 2]], [{"a": 1}]]
)
def test_shapes_that_make_no_sense_give_no_flops(tmp_path, dims):
    args = {"Input Dims": dims, "Input type": [[], {}], "Concrete Inputs": 3}
    trace = Trace().launch("aten::mm", "gemm", 100, 50, op_args=args)
    report = kinestream.report(trace.write(tmp_path / "t.json"))
    assert not any(one["flops"] for one in report["shapes"]) and "gemm" in str(report)


def test_a_collective_has_its_own_name_its_bytes_and_its_bus_bandwidth(tmp_path):
    trace = Trace()
    sizes = {
        "In msg nelems": 250_000,
        "Out msg nelems": 1_000_000,
        "dtype": "Half",
        "Group size": 4,
    }
    for at, name in ((100, "allreduce"), (300, "_allgather_base")):
        said = sizes | {"Collective name": name}
        trace.launch("record_param_comms", "ncclDevKernel_Generic", at, 100, **said)
    shapes = {"Input Dims": [[10, 100]], "Input type": ["float"]}
    trace.add("user_annotation", "nccl:all_to_all", 491, 6, **shapes, **{"External id": 99})
    trace.launch("record_param_comms", "ncclKernel_SendRecv", 500, 30)
    trace.launch("symm_mem::all_reduce_", "multimem_all_reduce_kernel", 600, 20, op_args=shapes)
    report = kinestream.report(trace.write(tmp_path / "t.json"))
    assert [
        (one["name"], one["count"], one["bytes"], one["bus_bytes"], one["bus_ns"])
        for one in report["processes"][0]["devices"][0]["collectives"]
    ] == [
        ("allreduce", 2, 2_004_000, 3_000_000, 100_000),
        ("allgather", 1, 2_000_000, 1_500_000, 100_000),
        ("alltoall", 1, 4000, 0, 0),
    ]
    assert [one["name"] for one in report["ops"]][:3] == ["allreduce", "allgather", "alltoall"]
    assert "30.0 GB/s" in str(report)


@pytest.mark.parametrize(
    ("kernel", "collective"),
    [
        ("void dpsk::ep::internode::dispatch<false, 8>(int4*)", "alltoall"),
        ("deep_ep::internode_ll::combine<true>(void*)", "alltoall"),
        ("void vllm::cross_device_reduce_2stage<half, 8>(int)", "allreduce"),
        ("void (anonymous namespace)::multimem_all_gather_kernel<16>(char*)", "allgather"),
        ("void (anonymous namespace)::two_shot_all_reduce_kernel<float>(float*)", "allreduce"),
        ("c10d::symmetric_memory::barrier_kernel(unsigned int**)", "barrier"),
        ("nvshmemi_proxy_rma_entrypoint", "other"),
    ],
)
def test_communication_is_not_only_nccls(kernel, collective):
    assert (kernel_class[kernel], collective_name[kernel]) == ("communication", collective)


def test_real_traces_give_their_longest_call_shapes_memory_and_collectives():
    report = kinestream.report(shared("traces/b200_eager_overlap.json.gz"))
    longest = max(report["kernels"], key=lambda one: one["max_ns"])
    assert round(longest["max_ns"], -2) == 223_200 and "223.2 us" in str(report)
    all_reduce, all_gather = report["processes"][0]["devices"][0]["collectives"]
    assert (all_reduce["name"], all_reduce["count"]) == ("allreduce", 73)
    assert all_gather["bus_bytes"] == 201_088 * 2 * 7 // 8

    report = kinestream.report(shared("traces/dlrm_8_ranks/rank0.json.gz"), top=100)
    collectives = report["processes"][0]["devices"][0]["collectives"]
    assert {one["name"] for one in collectives if one["bytes"]} == {"alltoall", "allreduce"}
    assert "record_param_comms" not in [one["name"] for one in report["ops"]]

    report = kinestream.report(path := shared("traces/h100_qwen.json.gz"))
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    totals = [one["args"]["Total Allocated"] for one in events if one["name"] == "[memory]"]
    assert report["processes"][0]["memory"][-1]["bytes"] == max(totals)
    assert report["shapes"][0]["flops"] == 48 * 2 * 8944 * 1024 * 2816
    assert report["findings"] == []
