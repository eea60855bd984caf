"""The time lost to each symptom, and the findings made from it, on made-up activities."""

import pytest
from kinestream.stream.analysis.ranks.job_summary import JobSummary, Straggler
from kinestream.stream.analysis.tables.trimming import trimmed
from kinestream.stream.analysis.tables.view import as_shown
from kinestream.stream.link.steps import STEP_TID
from kinestream.stream.model.digest import Cut
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.metadata import encode_metadata
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import Rows
from kinestream.stream.recording.exact import accounted
from kinestream.stream.results.findings import findings_of

from tests.activities import MS, SECOND, Driver, annotation, kernel, span, tables_between

from .test_lines import play, sampled, stack

US, STEP, STEPS = 1000, 100 * MS, 40


def sync(start, end, **more):
    call = span("cudaStreamSynchronize", start + US, end, Kind.CUDA_RUNTIME, **more)
    return [span("aten::nonzero", start, end + US, **more), call]


def reading(name, at, values):
    return span(name, at, at, Kind.COUNTER, device=0, metadata=encode_metadata(values))


def clock(at, mhz, reason):
    limits = reading("GPU throttling", at, {reason: 1})
    return [limits, reading("GPU clock", at, {"MHz": mhz, "max MHz": 2000})]


def copy(name, start, end):
    return kernel(f"Memcpy HtoD ({name} -> Device)", start, end, kind=Kind.GPU_MEMCPY, tid=8)


def tiny_kernels(at, launch=None):
    starts = range(at, at + 20 * MS, 50 * US)
    return [kernel("add", one, one + 10 * US, launch=launch) for one in starts]


def run(extra):
    """In each step a kernel runs for 80 ms. `extra` gives the rest, from the end of that kernel."""
    rows = [span("aten::first", 0, 1), kernel("gemm", STEPS * STEP, STEPS * STEP + 1)]
    for number, at in enumerate(range(0, STEPS * STEP, STEP), 1):
        rows += [kernel("gemm", at, at + 80 * MS), *extra(at + 80 * MS)]
        rows.append(annotation(f"ProfilerStep#{number}", at, at + STEP, tid=STEP_TID))
    return Rows.concat(rows)


def findings(rows, stacks=None):
    """Live, and for a stretch that is looked at later, which must agree."""
    driver = play(rows, stacks or Rows())
    parts = [rows, stacks] if stacks else [rows]
    later, _ = accounted(driver.process, Cut((0, STEPS * STEP + 1), driver.total.extent), parts)
    found = findings_of({driver.process: as_shown(driver.total.tables)})
    assert found == findings_of({driver.process: as_shown(later)})
    return found


@pytest.mark.parametrize(
    ("rule", "lost_ms", "extra"),
    [
        # The GPU idles for 15 ms of it. Without it the host is ahead, and hides the other 5 too.
        ("data_loading", 20, lambda at: [annotation("next_batch", at - 50 * MS, at + 15 * MS)]),
        ("gc", 12, lambda at: [span("gc", at, at + 12 * MS, Kind.PYTHON_GC, tid=5)]),
        ("recompilation", 9, lambda at: [annotation("torch.compile", at, at + 9 * MS)]),
        ("sync", 20, lambda at: sync(at - 30 * MS, at)),
        ("sync", 7, lambda at: sync(at - 7 * MS - US, at)),
        ("pageable_copies", 6, lambda at: [copy("Pageable", at - 30 * MS, at + 6 * MS)]),
        (
            "exposed_communication",
            11,
            lambda at: [kernel("nccl", at - 9 * MS, at + 11 * MS, tid=8)],
        ),
        ("launch_bound", 15.96, tiny_kernels),
        ("throttling", 20, lambda at: clock(at, 1500, "thermal")),
        ("throttling", 40, lambda at: clock(at, 1000, "power cap")),
    ],
)
def test_a_finding_has_the_time_that_the_gpu_lost(rule, lost_ms, extra):
    (found,) = findings(run(extra))
    assert found.rule == rule and found.share == pytest.approx(lost_ms / 100, abs=1e-4)
    assert found.saving_ns == pytest.approx(STEPS * lost_ms * MS, abs=1)


@pytest.mark.parametrize(
    "extra",
    [
        lambda at: [annotation("next_batch", at - 70 * MS, at)],
        lambda at: [annotation("next_batch", at, at + 4 * MS)],
        lambda at: sync(at - 30 * MS, at, tid=5),
        lambda at: [*sync(at - 30 * MS, at), kernel("gemm", at + 50 * US, at + 20 * MS)],
        lambda at: [copy("Pageable", at - 30 * MS, at), copy("Pinned", at, at + 20 * MS)],
        lambda at: [kernel("nccl", at - 60 * MS, at + 9 * MS, tid=8)],
        lambda at: tiny_kernels(at, launch=at - MS),
        lambda at: clock(at, 1700, "power cap"),
    ],
    ids=[
        *("hidden loading", "little loading", "another thread's sync", "a sync that costs nothing"),
        *("hidden or pinned copies", "overlap", "a graph of tiny kernels", "the usual power cap"),
    ],
)
def test_what_costs_the_gpu_little_is_no_finding(extra):
    assert findings(run(extra)) == []


@pytest.mark.parametrize("shipped_every", [30 * MS, 700 * MS, 100 * SECOND])
@pytest.mark.parametrize(("gap_ns", "lost_ns"), [(400 * MS, 400 * MS), (3 * SECOND, 900 * MS)])
def test_syncs_cost_the_same_however_they_are_shipped_and_the_last_costs_nothing(
    shipped_every, gap_ns, lost_ns
):
    rows, busy_ns, driver = [], 900 * MS, Driver()
    for at in range(SECOND, SECOND + 6 * (busy_ns + gap_ns), busy_ns + gap_ns):
        end = at + busy_ns
        rows += [kernel("gemm", at, end - US), kernel("add", end - US, end, launch=at + US)]
        rows += sync(at, end)
    rows = Rows.concat(rows)
    for now in range(0, end + gap_ns, shipped_every):
        has_ended = (rows["end_ns"] <= now) & (rows["end_ns"] > now - shipped_every)
        driver.ship(now, rows.where(has_ended), settled_ns=now - busy_ns)
    driver.ship(end + gap_ns, rows.where(rows["end_ns"] > now), final=True)
    later = tables_between(driver.process, [rows], 0, end + gap_ns, [0])
    for tables in (driver.total.tables, later):
        times = tables["symptoms", 0].column()
        syncs = {name: time_ns for name, time_ns in times.items() if name.startswith("sync:")}
        assert syncs == {"sync:aten::nonzero": pytest.approx(5 * lost_ns, abs=MS)}


def test_the_compile_of_step_0_is_no_recompilation():
    rows = Rows.concat(
        [
            kernel("first", 0, 1),
            annotation("torch.compile", 1, 3 * SECOND),
            annotation("ProfilerStep#0", 0, 3 * SECOND + 1, tid=STEP_TID),
            kernel("gemm", 3 * SECOND, 3 * SECOND + 1),
            kernel("gemm", 3 * SECOND + 1, STEPS * STEP + 1),
        ]
    )
    assert findings(rows) == []


def test_a_sync_is_placed_on_its_own_line_and_not_on_that_of_the_gap_after_it():
    truth = [
        one
        for at in range(0, STEPS * STEP, STEP)
        for one in (
            (at + 50 * MS, stack("forward", 3)),
            (at + 80 * MS, stack("log_loss", 7)),
            (at + STEP, stack("prepare", 9)),
        )
    ]
    (found,) = findings(run(lambda at: sync(at - 30 * MS, at)), sampled(truth))
    assert found.place == "log_loss (train.py:7), in aten::nonzero"
    assert f"{STEPS} times" in found.evidence


def test_findings_are_five_at_most_largest_first_and_each_names_its_worst_rank():
    def everything(loading_ms):
        return lambda at: [
            annotation("next_batch", at, at + loading_ms * MS),
            span("gc", at + 14 * MS, at + 20 * MS, Kind.PYTHON_GC),
            *sync(at - 30 * MS, at),
            *clock(at, 1000, "thermal"),
            kernel("nccl", at + 20 * MS, at + 20 * MS + 1, tid=8),
        ]

    extras = [
        everything(8),
        everything(13),
        lambda at: [copy("Pageable", at, at + 5 * MS + US)],
        lambda at: [kernel("ncclAllGather", at, at + 15 * MS)],
    ]
    ranks = {
        Process(1, rank=rank): as_shown(trimmed(play(run(extra), Rows()).total.tables, 8))
        for rank, extra in enumerate(extras)
    }
    found = {one.rule: one for one in findings_of(ranks)}
    assert [*found] == ["throttling", "sync", "exposed_communication", "data_loading", "gc"]
    assert found["data_loading"].place == "rank 1, GPU 0 (the worst of 2 ranks)"
    assert found["exposed_communication"].place == "in allgather, rank 3, GPU 0"

    late = {"rank": 2, "share": 0.3, "instead": "", "inferred": False, "line": ""}
    found = findings_of(ranks, [JobSummary("", 6, 20, 0, False, True, [], [Straggler(**late)])])
    assert (found[1].rule, found[1].rank, found[1].share) == ("straggler", 2, 0.3)
    assert "exposed_communication" not in [one.rule for one in found]
