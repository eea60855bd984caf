"""The latencies of annotations, and which of them are incidents."""

import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kinestream.stream.analysis.tables.trimming import trimmed
from kinestream.stream.analysis.tables.view import as_shown
from kinestream.stream.model.digest import merge_tables
from kinestream.stream.model.extent import CPU
from kinestream.stream.model.frames import Frame, stack_of
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.latencies import family_of, latencies
from kinestream.stream.model.process import Process
from kinestream.stream.model.stacks import THREAD_LANES, Sample, stack_rows
from kinestream.stream.recording.summary import ProcessSummary
from kinestream.stream.results.describe import describe_spans, describe_time
from kinestream.stream.wire.nats.packed_digests import pack_digest, unpack_digest
from kinestream.stream.wire.store.summaries import stored_tables, summed_tables

from tests.activities import MS, SECOND, Driver, annotation, kernel, span

STEPS = 999_999_999


@given(
    st.lists(st.lists(st.integers(1000, 10**13), min_size=1, max_size=40), min_size=1, max_size=5)
)
def test_percentiles_hold_however_the_spans_are_split_and_stored(parts):
    found = []
    for at, own in enumerate(parts):
        names = np.array([f"request {at * 100 + one}" for one in range(len(own))], object)
        table = {("spans", CPU): latencies(names, np.array(own) + 7, np.array(own))}
        found.append(summed_tables(stored_tables(table)))
    (row,), every = (
        describe_spans([merge_tables(found)], 10),
        sorted(np.concatenate(parts).tolist()),
    )
    assert (row.count, row.total_ns) == (len(every), sum(every))
    assert (row.max_ns, row.max_start_ns) == (every[-1], every[-1] + 7)
    for key, share in (("p50_ns", 0.5), ("p99_ns", 0.99)):
        assert getattr(row, key) == pytest.approx(
            every[math.ceil(share * len(every)) - 1], rel=0.06
        )
    (rough,) = describe_spans([trimmed(merge_tables(found), 1)], 10)
    assert (rough.count, rough.max_ns) == (len(every), every[-1])


def test_the_longest_span_is_found_where_old_wide_buckets_meet_fine_ones():
    def table(*durations):
        names = np.full(len(durations), "load", object)
        return {("spans", CPU): latencies(names, np.array(durations) + 7, np.array(durations))}

    old = trimmed(table(200, 300, 400, 500, 1010), 1)
    (row,) = describe_spans([old, table(1090)], 10)
    assert (row.max_ns, row.max_start_ns) == (1090, 1097)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("execute_context_3(512)_generation_0(0)", "execute_context_N(N)_generation_N(N)"),
        ("req17", "reqN"),
        ("batch 32x128, 0.5", "batch NxN, N"),
        ("chat-3fa85f64-5717-4562-b3fc-2c963f66afa6", "chat-N"),
        ("cmpl-9b2f04aa17c3", "cmpl-N"),
        ("GPT2Model.conv2d", "GPT2Model.conv2d"),
    ],
)
def test_names_that_differ_by_a_number_are_one_family(name, family):
    assert family_of[name] == family


def serve(durations_ms, inner=lambda start, end: (), **options):
    driver, now = Driver(**options), SECOND
    for number, duration_ms in enumerate(durations_ms):
        start, now = now + MS, now + MS + round(duration_ms * MS)
        own = annotation("request", start, now, id=number + 1, metadata=b'"number":%d' % number)
        driver.ship(now, own, *inner(start, now))
    driver.ship(now + SECOND, final=True)
    return driver.total


@pytest.mark.parametrize(
    ("durations_ms", "slow"),
    [
        ([5000] + [20] * 20, []),  # warming up
        ([5000] + [20] * 20 + [2000], [21]),
        ([20, 20, 2000] + [20] * 10, [2]),
        ([20] * 20 + [2000] + [20] * 20 + [5000], [20, 41]),
        ([20] * 20 + [2000] + [20] * 7 + [2000], [20, 28]),
        (([20] * 20 + [2000]) * 4, [20]),  # a regular phase
        ([20] * 20 + [150], [20]),
        ([20] * 20 + [70], []),  # the host's noise is not known yet
        ([2] * 500 + [50], [500]),
    ],
)
def test_a_span_is_slow_against_the_others_of_its_name(durations_ms, slow):
    assert [one.details["metadata"]["number"] for one in serve(durations_ms).incidents] == slow
    assert not serve(durations_ms, slow_step_factor=0).incidents


@pytest.mark.parametrize(
    ("name", "is_judged"),
    [("PP:4F4", False), ("Backward 0", False), ("Forward 12", False), ("Forward 2 words", True)],
)
def test_a_pipelines_microbatch_may_wait_for_another_stage(name, is_judged):
    driver, now = Driver(), SECOND
    for number in range(40):
        began, now = now, now + (900 if number == 30 else 15) * MS
        driver.ship(now, annotation(name, began, now, id=number + 1))
    driver.ship(now + 1, final=True)
    assert [one.type for one in driver.total.incidents] == ["slow_span"] * is_judged


def test_a_long_tail_is_seldom_an_incident():
    draw = random.Random(1)
    assert len(serve([draw.expovariate(1 / 400) for _ in range(1000)]).incidents) <= 3


def test_a_stall_is_told_once_for_the_outermost_span_with_where_its_time_went_also_on_a_hub():
    def inner(start, end):
        yield annotation("decode", start + 10, end - 10, id=start)
        yield span("cudaStreamSynchronize", start + MS, end - MS, Kind.CUDA_RUNTIME)
        yield kernel("gemm", start + MS, end - MS, start + 100)

    digest = serve([20] * 10 + [2000], inner)
    (slow,) = digest.incidents
    told = slow.details
    assert (told["span"], told["usual_ns"], told["cause"]) == ("request", 20 * MS, "sync")
    assert slow.end_ns - slow.start_ns == 2 * SECOND
    assert told["causes_ns"]["sync"] == told["gpu_ns"] == 2 * SECOND - 2 * MS
    assert slow.details["metadata"] == {"number": 10}
    relayed = unpack_digest(pack_digest(digest))
    assert relayed.incidents == [slow]
    assert describe_spans([relayed.tables], 5) == describe_spans([digest.tables], 5)


@pytest.mark.parametrize(
    ("hz", "changes_ms", "named"),
    [(2, 1000, "later"), (2, 1450, None), (20, 1000, "earlier"), (0, 1000, "earlier")],
)
def test_a_sample_from_before_a_slow_span_names_its_line_only_if_others_must_have_seen_it_too(
    hz, changes_ms, named
):
    def stacks(start, end):
        if end - start > SECOND:
            edges = start - 100 * MS, start + changes_ms * MS, end
            for at, name in enumerate(("earlier", "later")):
                stack = stack_of([Frame(name, "/app/server.py", at + 1).text])
                yield stack_rows(1, [Sample(THREAD_LANES + 1, *edges[at : at + 2], stack, hz)])

    (slow,) = serve([20] * 10 + [1500], stacks).incidents
    assert slow.details.get("line", {}).get("function") == named


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_slow_span_has_what_autograds_thread_did_for_its_thread_and_for_no_other(is_shared):
    def backward(start, end):
        middle = (start + end) // 2 if is_shared else end - 1
        own = span("OwnBackward", start + 1, middle, tid=5, origin_tid=1)
        other = span("OtherBackward", middle, end, tid=5, origin_tid=2 if is_shared else 1)
        launches = (start + 2, start + 2 + 3 * MS), (end - 1, end - 1 + MS)
        return own, other, *(kernel("gemm", *period, launch_tid=5) for period in launches)

    (incident,) = serve([50] * 20 + [1000] + [50] * 5, backward).incidents
    assert incident.details["gpu_ns"] == (3 if is_shared else 4) * MS
    assert incident.details["causes_ns"]["op"] == pytest.approx(SECOND / (1 + is_shared), abs=MS)


@pytest.mark.parametrize(
    ("launched_ms", "began_ms", "is_slow"),
    [(1, 1000.1, False), (1, 2, True), (999, 1000.1, True)],
    ids=["queued all along", "the GPU ran dry", "launched after the stall"],
)
def test_a_span_that_is_ahead_of_its_gpu_is_not_slow(launched_ms, began_ms, is_slow):
    def work(start, end):
        if end - start == SECOND:
            began = start + round(began_ms * MS)
            yield kernel("gemm", began, began + MS // 2, start + launched_ms * MS)

    assert len(serve([20] * 10 + [1000] + [20] * 5, work).incidents) == is_slow


def test_a_span_in_a_slow_step_is_left_to_that_step():
    numbers = iter(range(100))

    def step(start, end):
        yield annotation(f"ProfilerStep#{next(numbers)}", start - MS, end, tid=STEPS)

    assert [one.type for one in serve([20] * 10 + [2000], step).incidents] == ["slow_step"]


def test_a_request_that_is_stuck_for_good_hides_no_later_one():
    driver, stuck = Driver(hang_seconds=10), []
    for second in range(1, 60):
        now = second * SECOND
        stuck += [(now, 1000 + second)] * (second in (10, 11, 35))
        still = [annotation("request", start, now, id=key, tid=key) for start, key in stuck]
        driver.ship(now, annotation("request", now - MS, now, id=second), open_spans=still)
    assert [(one.type, one.start_ns // SECOND) for one in driver.total.incidents] == [
        ("hang", 10),
        ("hang", 35),
    ]


def test_start_up_is_shown_apart_and_only_where_all_of_it_is_in_the_sum():
    driver = Driver()
    driver.process.started_ns = 0
    driver.ship(SECOND, span("Python GC", 0, MS, Kind.PYTHON_GC))
    driver.ship(10 * SECOND, span("aten::empty", 9 * SECOND, 9 * SECOND + MS))
    driver.ship(21 * SECOND, annotation("ProfilerStep#0", 0, 20 * SECOND, tid=STEPS))
    driver.ship(23 * SECOND, final=True)
    shown = describe_time(Process(1), ProcessSummary(as_shown(driver.total.tables)), 5)
    assert shown.startup.total_ns == 20 * SECOND - MS
    assert [(one.cause, one.total_ns) for one in shown.main_thread] == [
        ("python", 3 * SECOND),
        ("op", MS),
    ]
    assert (
        describe_time(Process(1), ProcessSummary(as_shown(driver.digests[2].tables)), 5).startup
        is None
    )


def test_a_steps_time_is_its_pace_on_the_gpu_and_a_sync_every_tenth_is_not_slow():
    driver, host, gpu = Driver(), SECOND, SECOND
    for number in range(1, 41):
        work = kernel("gemm", gpu, gpu := gpu + 100 * MS, host)
        end = gpu if number % 10 == 0 else host + MS
        driver.ship(end, work, annotation(f"ProfilerStep#{number}", host, host := end, tid=STEPS))
    driver.ship(gpu + SECOND, final=True)
    steps = unpack_digest(pack_digest(driver.total)).steps
    assert {one.time_ns for one in steps} == {100 * MS} and not driver.total.incidents
    assert {one.end_ns - one.start_ns for one in steps} == {MS, 991 * MS}
