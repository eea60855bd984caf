"""A capture is one window, in whatever order its activities come."""

import contextlib

import trio
from hypothesis import example, given, settings
from hypothesis import strategies as st
from kinestream.sinks.chrome.file import Destination
from kinestream.sinks.chrome.flight_recorder import FlightRecorder
from kinestream.stream.config.trace_ids import TraceIds
from kinestream.stream.model.batch import Batch
from kinestream.stream.model.losses import Ledger
from kinestream.stream.model.process import Process
from kinestream.stream.runtime.history import History
from kinestream.stream.runtime.observers import Observers

from tests.activities import MS, span
from tests.sinks.files.disk import EPOCH_NS, SECOND, Disk
from tests.support import Traces

HOUR_MS = 3_600_000
# Each is a rank, how long before its batch its span ended, and how long that took.
SPANS = st.tuples(
    st.integers(0, 2), st.integers(0, 5000), st.sampled_from([0, 5, 3000, 50 * HOUR_MS])
)


@settings(max_examples=30)
@given(st.lists(SPANS, min_size=1, max_size=8))
@example([(0, 0, 0), (0, 500, 0)])  # a kernel that CUPTI has held back
@example([(0, 0, 0), (2, 0, 50 * HOUR_MS)])  # a span of an older process
def test_a_save_is_one_folder_of_its_own_day_with_exact_times(tmp_path_factory, spans):
    folder, history, said, made = tmp_path_factory.mktemp("save"), History(), [], []
    ranks = [Process(1 + at, rank=at, started_ns=EPOCH_NS - at * 10**14) for at in range(3)]
    for number, (rank, late_ms, length_ms) in enumerate(spans):
        clock_ns = EPOCH_NS + number * 100 * MS + 123
        end_ns = clock_ns - late_ms * MS
        made.append((end_ns - length_ms * MS, end_ns))
        history.add(Batch(ranks[rank], span("op", *made[-1], id=number + 1), clock_ns))
    with contextlib.closing(Observers(lambda event: said.append(event.data.get("text")))) as log:
        recorder = FlightRecorder(Destination(folder), 2048, history, TraceIds(), Ledger(), log)
        trio.run(recorder.save, "hang")
    (window,) = (folder / "captures/hang").iterdir()
    assert window.name.startswith("20270115T0")
    assert f"hang: saved the flight recorder in {window}" in said
    saved = Traces(window)
    assert len(saved.paths) == len({rank for rank, _, _ in spans})
    assert sorted((op["start_ns"], op["end_ns"]) for op in saved.of("cpu_op")) == sorted(made)


def test_a_replay_has_no_window_before_its_first(tmp_path):
    disk = Disk(tmp_path)
    disk.write(10)
    disk.write(9.5, clock_s=10.1)
    traces = disk.close()
    assert [op["end_ns"] - EPOCH_NS for op in traces.of("cpu_op")] == [9.5 * SECOND, 10 * SECOND]
    assert len(traces.paths) == 1
