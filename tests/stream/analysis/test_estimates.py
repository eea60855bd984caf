"""Estimates from observed stretches, through the linker and the analyser, with no process."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kinestream.stream.analysis.analyser import Analyser
from kinestream.stream.analysis.tables.trimming import trimmed
from kinestream.stream.analysis.tables.view import as_shown, coverage_of
from kinestream.stream.link.linker import Linker
from kinestream.stream.model.batch import Shipment
from kinestream.stream.model.digest import merge_digests
from kinestream.stream.model.extent import CPU
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import Rows
from kinestream.stream.model.sampling import CATEGORY, stretch_rows, stretches_in
from kinestream.stream.model.tally import COUNT
from kinestream.stream.wire.nats.packed_digests import pack_digest, unpack_digest
from kinestream.stream.wire.nats.packed_rows import pack_rows, unpack_rows

from tests.activities import MS, annotation, span, tables_between

US, STEP_NS = 1000, 10 * MS
# Op, kernel and its microseconds. Each op takes 1 ms on the host, and launches half way.
OPS = [("linear", "gemm", 400), ("attention", "gemm", 90), ("add", "each", 20), ("mul", "each", 20)]
RARE = "clip", "norm", 450


def stretch(start, end, chance, mid_step=False):
    return stretch_rows(1, *(np.array([one]) for one in (start, end, chance, mid_step)))


def launch(at, kernel, length, op_id=0, tid=1):
    call = span(
        "cudaLaunchKernel", at, at + US, Kind.CUDA_RUNTIME, tid, correlation=at, op_id=op_id
    )
    work = span(kernel, at + US, at + US + length, Kind.KERNEL, 7, correlation=at, device=0)
    return [call, work]


def step_rows(number, chance):
    """`chance` is None with no budget."""
    began = (number + 1) * STEP_NS
    rows = [annotation("forward", began, began + 7 * MS, id=began + 1)]
    rows += [] if chance is None else [stretch(began, began + STEP_NS, chance)]
    for at, (op, kernel, length) in enumerate(OPS + [RARE] * (number % 10 == 9)):
        start = began + at * MS
        rows += [] if chance == 0 else [span(op, start, start + MS, id=start)]
        rows += launch(start + MS // 2, kernel, length * US, 0 if chance == 0 else start)
    return Rows.concat(rows)


def run(steps, per_shipment=50):
    process = Process(1)
    linker, analyser, batches, digests = Linker(process), Analyser(process, 0, 0), [], []
    for first in range(0, len(steps), per_shipment):
        last = min(first + per_shipment, len(steps))
        at, rows = (last + 1) * STEP_NS, Rows.concat(steps[first:last])
        shipment = Shipment(process, rows, clock_ns=at, steady_ns=at, final=last == len(steps))
        batches.append(linker.feed(shipment))
        digests.append(analyser.feed(batches[-1], shipment))
    return merge_digests([one for one in digests if one]), batches


@pytest.fixture(scope="module")
def steps():
    return {chance: [step_rows(at, chance) for at in range(600)] for chance in (None, 0, 0.1)}


def sampled(steps, seed):
    """One in ten, as the collector chooses them, and at least one that has the rare op."""
    dice = random.Random(seed)
    chosen = {first + dice.randrange(10) for first in range(0, 600, 10)} | {459}
    return [steps[0.1 if at in chosen else 0][at] for at in range(600)]


def columns(tables, key, at=1):
    return {name: value for name, value in tables[key].column(at).items() if value}


def test_estimates_match_a_full_run_and_the_rest_is_exact(steps):
    full, some = run(steps[None])[0].tables, run(sampled(steps, 0))[0].tables
    shown = as_shown(some)
    for table in ("kernels", "annotations", "split", "classes"):
        assert columns(some, (table, 0)) == columns(full, (table, 0))
    assert columns(some, ("ops", 0))["not observed"] > 0.8 * sum(columns(full, ("ops", 0)).values())
    assert columns(some, ("links", CPU), COUNT).keys() == {"linked"}
    assert columns(shown, ("ops", 0)) == pytest.approx(columns(full, ("ops", 0)), rel=1e-6)
    assert columns(shown, ("ops", 0), COUNT) == columns(full, ("ops", 0), COUNT)
    for key in (("idle", 0), ("cpu_ops", CPU)):
        true, estimated = columns(full, key), columns(shown, key)
        assert estimated.keys() == true.keys()
        assert all(
            estimated[one] == pytest.approx(true[one], rel=0.05)
            for one in true
            if "clip" not in one
        )
    assert sum(columns(shown, ("idle", 0)).values()) == columns(full, ("split", 0))["idle"]
    assert coverage_of([full]) is None and coverage_of([some]) == pytest.approx(0.1, abs=0.002)


@settings(max_examples=6)
@given(st.integers(0, 99), st.integers(3, 200))
def test_estimates_do_not_depend_on_how_the_stream_is_cut(steps, seed, per_shipment):
    rows = sampled(steps, seed)
    whole, cut = (as_shown(run(rows, size)[0].tables) for size in (600, per_shipment))
    for key in (("ops", 0), ("idle", 0), ("cpu_ops", CPU)):
        assert columns(cut, key) == pytest.approx(columns(whole, key), abs=20)


@pytest.mark.parametrize("is_selection", [False, True])
def test_tables_and_coverage_are_for_the_whole_of_a_run_that_began_exact(steps, is_selection):
    true = run(steps[None])[0].tables
    digest, batches = run([*steps[None][:300], *sampled(steps, 0)[300:]])
    tables = digest.tables
    if is_selection:
        parts = [batch.rows for batch in batches]
        tables = tables_between(Process(1), parts, STEP_NS, 601 * STEP_NS, {0})
    shown = as_shown(tables)
    assert columns(shown, ("ops", 0)) == pytest.approx(columns(true, ("ops", 0)), rel=1e-6)
    for key, name in ((("idle", 0), "op:linear"), (("cpu_ops", CPU), "linear")):
        assert columns(shown, key)[name] == pytest.approx(columns(true, key)[name], rel=0.03)
    assert coverage_of([tables]) == pytest.approx(0.55, abs=0.005)


def test_what_was_never_observed_stays_so(steps):
    rows = [steps[0.1 if at % 10 == 3 else 0][at] for at in range(100)]
    shown = columns(as_shown(run(rows)[0].tables), ("ops", 0))
    assert shown["not observed"] == 10 * RARE[2] * US and "clip" not in shown


def test_a_hub_and_a_zoomed_view_give_the_estimates_too(steps):
    digest, batches = run(sampled(steps, 1))
    shown = as_shown(digest.tables)
    relayed = as_shown(trimmed(unpack_digest(pack_digest(digest)).tables, 16))
    assert all(columns(relayed, key) == columns(shown, key) for key in (("ops", 0), ("idle", 0)))

    rows = Rows.concat(unpack_rows(pack_rows(batch.rows)) for batch in batches)
    period = 460 * STEP_NS, 461 * STEP_NS  # one observed step, which stands for no other here
    rows = rows.where((rows["end_ns"] >= period[0]) & (rows["start_ns"] < period[1]))
    zoomed = tables_between(Process(1), [rows], *period, {0})
    assert coverage_of([zoomed]) is None
    assert set(columns(as_shown(zoomed), ("cpu_ops", CPU), COUNT).values()) == {1}


def link(*rows):
    batch = Linker(Process(1)).feed(Shipment(Process(1), Rows.concat(rows), final=True))
    kernels = batch.rows.where(batch["kind"] == Kind.KERNEL)
    names = "name", "op", "annotation", "probability"
    return sorted(zip(*(kernels[name].tolist() for name in names), strict=True))


def test_op_that_outlasts_its_stretch_or_began_before_it_gives_no_wrong_link():
    assert link(
        *(
            stretch(1, 10 * MS, 0.5),
            stretch(10 * MS, 20 * MS, 0),
            stretch(20 * MS, 40 * MS, 0.5, True),
        ),
        span("outer", 5 * MS, 15 * MS, id=3),
        *launch(6 * MS, "a", US, 3),
        *launch(12 * MS, "b", US, 3),  # by an inner op that was not observed
        *launch(21 * MS, "c", US),
        *launch(30 * MS, "d", US),
    ) == [("a", "outer", "", 0.5), ("b", "", "", 0), ("c", "", "", 0), ("d", "", "", 0.5)]


@pytest.mark.parametrize(("origins", "expected"), [([1, 1], "backward"), ([1, 3], "")])
def test_autograd_thread_keeps_its_annotation_if_it_serves_one_thread(origins, expected):
    ops = [span("Node", at + 2, at + 3, tid=2, origin_tid=one) for at, one in enumerate(origins)]
    rows = stretch(1, MS, 0.5), stretch(MS, 9 * MS, 0), annotation("backward", MS, 9 * MS, id=9)
    assert link(*rows, *ops, *launch(2 * MS, "a", US, tid=2)) == [("a", "", expected, 0)]


@pytest.mark.parametrize(
    "given", [b"", b'"probability":"x"', b'"probability":-1', b'"probability":7']
)
def test_stretch_with_no_valid_probability_counts_as_observed(given):
    rows = span("x", 1, 2, Kind.OTHER, category=CATEGORY, metadata=[given])
    assert stretches_in(rows)["probability"].tolist() == [1]
