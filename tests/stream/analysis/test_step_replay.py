"""What a fix of one process would gain. The truth is the same loop, run without the fault."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kinestream.stream.analysis.tables.view import as_shown
from kinestream.stream.model.extent import CPU
from kinestream.stream.model.kinds import Kind
from kinestream.stream.results.findings import findings_of

from tests.activities import MS, SECOND, Driver, annotation, kernel, span

STEPS = 40
HOST_SPANS = {
    "data_loading": lambda *at: annotation("load_batch", *at),
    "gc": lambda *at: span("Python GC", *at, Kind.PYTHON_GC),
    "python": lambda *at: annotation("log", *at),
}


def run(loop, without=None):
    """A loop has pairs of an action and its milliseconds. Returns its rows and its steady step."""
    host = gpu = SECOND
    rows, ends = [], []
    for number in range(STEPS):
        began = host
        for action, ms in loop:
            if action == without:
                continue
            if action == "launch":
                start = max(host, gpu)
                rows.append(kernel("gemm", start, gpu := start + ms * MS, launch=host))
                host += MS // 10
            elif action == "sync":
                rows.append(span("aten::item", host, host := max(host, gpu) + 1))
            else:
                rows.append(HOST_SPANS[action](host, host := host + ms * MS))
        rows.append(annotation(f"ProfilerStep#{number}", began, host))
        ends.append(max(host, gpu))
    return rows, (ends[-1] - ends[9]) / (STEPS - 10)


def tables_of(loop):
    rows, _ = run(loop)
    driver = Driver()
    driver.ship(max(int(row["end_ns"][0]) for row in rows), *rows, final=True)
    return driver.process, as_shown(driver.total.tables)


def findings(loop):
    return {finding.rule: finding for finding in findings_of(dict([tables_of(loop)]))}


@pytest.mark.parametrize(
    ("rule", "loop"),
    [
        ("data_loading", [("data_loading", 30), ("launch", 20), ("sync", 0)]),
        ("data_loading", [("data_loading", 30), ("launch", 20)]),
        # The GPU idles only for a third of the loading, but all of it holds the host up.
        ("data_loading", [("data_loading", 30), ("python", 40), ("launch", 20)]),
        ("sync", [("python", 10), ("launch", 20), ("sync", 0), ("python", 15), ("launch", 5)]),
        # The GPU hardly idles after this sync, but the host's next work is no longer hidden.
        ("sync", [("python", 30), ("launch", 40), ("sync", 0), ("launch", 1)]),
        ("gc", [("launch", 20), ("sync", 0), ("gc", 8), ("launch", 5), ("python", 2)]),
    ],
)
def test_the_predicted_step_is_that_of_the_loop_without_its_fault(rule, loop):
    found = findings(loop)[rule]
    assert not found.at_most and found.gain.startswith("about ")
    assert found.step_ns == pytest.approx(run(loop)[1], rel=0.02)
    assert found.predicted_step_ns == pytest.approx(run(loop, without=rule)[1], rel=0.02)
    assert found.share == pytest.approx(1 - found.predicted_step_ns / found.step_ns, abs=0.001)


ACTIONS = st.tuples(st.sampled_from([*HOST_SPANS, "launch", "sync"]), st.integers(1, 30))


@given(st.lists(ACTIONS, max_size=8), st.sampled_from(["data_loading", "sync", "gc"]))
@settings(max_examples=40)
def test_a_replay_of_any_loop_gives_its_step_with_and_without_an_action(actions, removed):
    loop = [("python", 1), *actions, ("launch", 3)]
    times = tables_of(loop)[1]["replays", CPU]
    steps, times = times.values[0, 0], times.column()
    assert times["unchanged"] / steps == pytest.approx(run(loop)[1], rel=0.02)
    fixed_ns = (times["unchanged"] - times[removed]) / steps
    assert fixed_ns == pytest.approx(run(loop, without=removed)[1], rel=0.02)


def test_a_replay_that_fits_badly_gives_only_a_bound():
    event_sync = [("data_loading", 30), ("launch", 20), ("launch", 1), ("sync", 0)]
    rows, _ = run(event_sync)
    # Other work keeps the GPU busy through each sync, which then does not seem to drain it.
    ends = [int(row["end_ns"][0]) for row in rows if row["name"][0] == "aten::item"]
    rows += [kernel("copy", end - MS, end + MS, launch=end - 21 * MS, tid=8) for end in ends]
    driver = Driver()
    driver.ship(ends[-1] + MS, *rows, final=True)
    found = findings_of({driver.process: as_shown(driver.total.tables)})
    (loading,) = (finding for finding in found if finding.rule == "data_loading")
    assert loading.at_most and loading.replay_error > 0.1 and loading.gain.startswith("up to ")
    assert loading.saving_ns == pytest.approx((STEPS - 1) * 29 * MS, rel=0.03)
