"""`diff` as a gate, and its account of a change."""

import json
import random

import pytest
from markdown_it import MarkdownIt

from tests.traces import Trace, diff

MS = 1000


def training(
    path,
    steps=20,
    load_ms=lambda step: 10,
    gemm_ms=20,
    gpu_steps=None,
    op="aten::mm",
    marked=True,
    pause_ms=0,
):
    trace, at = Trace(), 1000
    for step in range(steps):
        began, wait = at, round(load_ms(step) * MS)
        trace.add("user_annotation", "load_batch", at, wait - 20)
        trace.add("python_function", "train.py(12): read_shard", at, wait - 20)
        trace.add("user_annotation", "forward", at + wait - 15, 10)
        if gpu_steps is None or step < gpu_steps:
            trace.launch(op, "gemm", at + wait, gemm_ms * MS)
        at += wait + gemm_ms * MS
        if marked:
            trace.add("user_annotation", f"ProfilerStep#{step + 1}", began, at - began)
        at += pause_ms * MS
    return trace.write(path)


@pytest.fixture
def before(tmp_path):
    return training(tmp_path / "before.json")


def test_a_stall_in_every_fifth_step_fails_by_the_mean_and_shows_in_the_tail(before, tmp_path):
    after = training(tmp_path / "after.json", load_ms=lambda step: 10 + 500 * (step % 5 == 4))
    found = diff(before, after)
    assert (found["verdict"], found["exceeded"]) == ("regression", ["mean_step"])
    assert found["totals"]["step"]["percent"] == 0
    assert found["totals"]["mean_step"]["change_ns"] == 100_000_000
    assert [one["after_ns"] for one in found["tail"].values()] == [530_000_000] * 2


def test_the_change_of_a_step_is_accounted_for_in_full_in_each_view(before, tmp_path):
    found = diff(before, training(tmp_path / "a.json", 30, lambda _: 40, gemm_ms=22), top=2)
    views = {
        view: {one["label"]: round(one["change_ns"] / 1e6, 3) for one in rows}
        for view, rows in found["breakdown"].items()
    }
    assert views == {
        "causes": {"idle: data loading": 30, "GPU work": 2, "all else": 0},
        "lines": {"read_shard (train.py:12)": 30, "GPU busy": 2, "all else": 0},
        "annotations": {"load_batch": 30, "forward": 2, "all else": 0},
        "kernels": {"GPU idle": 30, "gemm": 2, "all else": 0},
    }
    assert not found["within_spread"] and found["notes"] == []
    rows = diff(before, tmp_path / "a.json", top=1)["breakdown"]["causes"]
    assert [one["change_ns"] for one in rows] == [30_000_000, 2_000_000]


def test_it_says_when_a_change_is_noise_or_rests_on_too_few_steps(before, tmp_path):
    noise = random.Random(1)
    noisy = [
        training(tmp_path / f"{side}.json", load_ms=lambda _: noise.uniform(1, 19)) for side in "ab"
    ]
    found = diff(*noisy, fail_over=None)
    assert found["within_spread"] and "within the spread" in found["notes"][0]
    assert found["verdict"] == "not_judged" and not found["too_few_steps"]
    found = diff(before, training(tmp_path / "short.json", 3))
    assert (found["verdict"], found["too_few_steps"]) == ("pass", True)
    assert "too few steps: 3" in found["notes"][0]


def test_what_lies_between_steps_or_in_no_step_is_not_overlooked(before, tmp_path):
    found = diff(before, training(tmp_path / "a.json", pause_ms=30))
    assert "between two steps went from 0.0 us to 30.0 ms" in found["notes"][0]
    found = diff(
        *(
            training(tmp_path / f"{ms}.json", load_ms=lambda _, ms=ms: ms, marked=False)
            for ms in (10, 40)
        )
    )
    assert found["exceeded"] == ["period"]
    cause = found["breakdown"]["causes"][0]
    assert (cause["label"], cause["change_ns"]) == ("idle: data loading", 19 * 30_000_000)


def test_an_op_inside_another_counts_once(tmp_path):
    flat, nested = Trace(), Trace()
    for at in range(0, 5000, 100):
        flat.add("cpu_op", "aten::addmm", at, 90)
        nested.add("cpu_op", "aten::linear", at, 90).add("cpu_op", "aten::addmm", at + 1, 88)
    found = diff(flat.write(tmp_path / "a.json"), nested.write(tmp_path / "b.json"))
    assert (found["verdict"], found["totals"]["cpu_ops"]["change_ns"]) == ("pass", 0)


def ops(path, count):
    trace = Trace()
    for at in range(count):
        trace.add("cpu_op", "aten::add", 10 * at, 5)
    return trace.write(path)


def test_missing_data_is_not_comparable_and_no_gain(before, tmp_path):
    def reasons(old, new):
        found = diff(old, new)
        assert found["verdict"] == "not_comparable"
        return [one["reason"] for one in found["not_comparable"]]

    path = tmp_path / "after.json"
    assert reasons(before, training(path, gpu_steps=0)) == ["no_gpu_data"]
    assert reasons(path, before) == ["no_gpu_data"]
    assert reasons(before, training(path, gpu_steps=8)) == ["no_gpu_data"]
    assert reasons(before, ops(path, 20)) == ["no_gpu_data", "no_steps"]
    assert reasons(ops(tmp_path / "whole.json", 2000), path) == ["ended_early"]
    trace = json.loads(before.read_text())
    path.write_text(json.dumps({"traceEvents": [*trace["traceEvents"], *[7] * 100]}))
    assert reasons(before, path) == ["dropped"]
    path.write_text(before.read_text()[:-2000])
    assert reasons(before, path) == ["cut_short"]
    events = trace["traceEvents"]
    kernels = [one for one in events if one["cat"] == "kernel"]
    on_gpu_1 = [one | {"pid": 1, "args": one["args"] | {"device": 1}} for one in kernels]
    more = [one | {"tid": 9, "args": one["args"] | {"stream": 9}} for one in kernels] * 2
    for lost in (on_gpu_1, more):
        path.write_text(json.dumps([*events, *lost]))
        assert set(reasons(path, before)) == {"no_gpu_data"}
    Trace().add("Trace", "nothing", 0, 5).write(path)
    assert reasons(path, path) == ["nothing_to_compare"]
    (ranks := tmp_path / "ranks").mkdir()
    for rank in range(2):
        header = {"distributedInfo": {"rank": rank, "world_size": 2}}
        (ranks / f"{rank}.json").write_text(json.dumps(trace | header))
    assert reasons(ranks, ranks / "0.json") == ["fewer_ranks"]


def test_the_gate_fails_on_what_is_not_comparable_and_markdown_keeps_names_text(
    kinestream, before, tmp_path
):
    rude = "`` | <img src=x> \\| @all [a](b)"
    lost = kinestream("diff", before, training(tmp_path / "a.json", gpu_steps=0), "--fail-over", 5)
    slow = training(tmp_path / "b.json", gemm_ms=30, op=rude)
    comment = kinestream("diff", before, slow, "--fail-over", 5, "--markdown")
    assert lost.finish().status == 1 and "Not comparable: AFTER has no GPU work" in lost.stdout
    assert comment.finish().status == 1
    html = MarkdownIt("js-default").render(comment.stdout)
    assert html.startswith("<p><strong>Median step grew by more than 5%</strong>")
    assert "<code>GPU work</code>" in html and "<code>forward</code>" in html
    assert "<code>`` | " in html and "@all" not in html.replace("| @all [a]", "")
    assert "<img" not in html and "<a " not in html
