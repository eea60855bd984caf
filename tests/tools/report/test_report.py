"""`kinestream report` and `kinestream diff`."""

import json

import pytest

from tests.support import shared

RUDE = "[bold]\x1b[2Jgemm[/bold]"


def write_trace(path, steps, gemm_us, marked=True):
    events = []

    def add(category, name, start, duration, pid=1, **args):
        place = {"ph": "X", "cat": category, "pid": pid, "tid": 1}
        events.append(place | {"name": name, "ts": start, "dur": duration, "args": args})

    # One more than is marked, as when a window ends in the middle of a step.
    for step in range(steps + 1):
        at, key = 1000 + step * (gemm_us + 200), 10 * step
        if marked and step < steps:
            add("user_annotation", f"ProfilerStep#{step + 1}", at, gemm_us + 200)
        for op, name, start, duration in (("add", "add", 20, 50), ("mm", RUDE, 100, gemm_us)):
            key += 1
            add("cpu_op", f"aten::{op}", at + start - 10, 8, **{"External id": key})
            ids = {"External id": key, "correlation": 1000 + key}
            add("cuda_runtime", "cudaLaunchKernel", at + start - 8, 4, **ids)
            add("kernel", name, at + start, duration, pid=0, device=0, stream=7, **ids)
    path.write_text(json.dumps(events))
    return path


def test_diff_is_per_step_ranked_and_fails_over_a_limit(kinestream, tmp_path):
    before, after = (
        write_trace(tmp_path / "a.json", 3, 800),
        write_trace(tmp_path / "b.json", 7, 1000),
    )
    commands = [
        kinestream("diff", before, after, "--json", "--fail-over", 30),
        kinestream("diff", before, after, "--fail-over", "10%"),
        kinestream("diff", after, before, "--fail-over", 0),
    ]
    found = json.loads(commands[0].succeeds().stdout)
    assert (found["steps"], found["totals"]["step"]["percent"]) == ([3, 7], pytest.approx(20))
    assert found["totals"]["gpu"]["change_ns"] == 200_000
    assert [(one["name"], one["percent"], one["after_count"]) for one in found["kernels"]] == [
        (RUDE, 25, 1)
    ]
    assert [one["name"] for one in found["ops"]] == ["aten::mm"]
    failed = commands[1].finish()
    assert failed.status == 1 and "Median step grew by more than 10%" in failed.stdout
    assert "[bold]\\x1b[2Jgemm[/bold]" in failed.stdout and "\x1b" not in failed.stdout
    commands[2].succeeds()


def test_diff_without_steps_compares_whole_traces_and_says_so(kinestream, tmp_path):
    before, after = (write_trace(tmp_path / f"{n}.json", n, 800, marked=n > 1) for n in (1, 3))
    said = kinestream("diff", before, after).succeeds().stdout
    assert "at least one has no steps" in said and "+100.0%" in said


def test_bad_input_is_refused_by_name(kinestream, tmp_path):
    (tmp_path / "notes.json").write_text("hello")
    good = write_trace(tmp_path / "a.json", 1, 1)
    for arguments, status, words in (
        (("report", "missing.json"), 1, "missing.json"),
        (("diff", good, "notes.json"), 1, "notes.json"),
        (("diff", good, good, "--fail-over", "lots"), 2, "--fail-over"),
    ):
        refused = kinestream(*arguments).finish()
        assert (refused.status, refused.stdout) == (status, "")
        assert words in refused.stderr and "Traceback" not in refused.stderr


def test_report_of_a_real_trace_answers_in_words(kinestream):
    said = kinestream("report", shared("traces/kineto_2021_01_array.json.gz")).succeeds().stdout
    for words in ("Time split", "Why idle", "Data", "convolution", "aten::cudnn_convolution"):
        assert words in said
    assert [line.split()[4] for line in said.partition("Steps")[2].splitlines()[1:2]] == ["6"]
