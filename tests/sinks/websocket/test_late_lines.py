"""A summary from digests, when stacks come six seconds at a time."""

from kinestream.sinks.websocket.timeline.selections import summary_of
from kinestream.stream.model.batch import Batch
from kinestream.stream.model.digest import Digest
from kinestream.stream.model.extent import CPU
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import NO_ROWS
from kinestream.stream.model.tally import tally_of
from kinestream.stream.recording.memory import MemoryRecording

from tests.activities import SECOND


def summary(seconds, last, lines_until=99):
    memory, process = MemoryRecording(), Process(1, started_ns=0)
    for second in range(1, seconds + 1):
        tables = {("idle", CPU): tally_of({"python:": SECOND})}
        if second % 6 == 0 and second <= lines_until:
            tables["lines", CPU] = tally_of({f"/app/train.py({second}): load": 6 * SECOND})
        digest = Digest((second - 1) * SECOND, second * SECOND, tables)
        memory.add(Batch(process, NO_ROWS, digest.end_ns, digest=digest), None)
    asked = (seconds - last) * SECOND + 1, seconds * SECOND
    return summary_of(memory, asked, [process.key], 0, False).processes[process]


def test_a_short_stretch_always_has_the_latest_lines_and_says_what_they_are_for():
    for seconds in (12, 16):
        own = summary(seconds, last=2)
        assert own.tables["idle", CPU].column() == {"python:": 2 * SECOND}
        assert own.tables["lines", CPU].column() == {"/app/train.py(12): load": 6 * SECOND}
        assert own.lines_ns == (6 * SECOND, 12 * SECOND)


def test_a_long_stretch_needs_no_such_note_and_old_lines_do_not_stay():
    own = summary(62, last=59)
    assert len(own.tables["lines", CPU].names) > 1 and own.lines_ns is None
    assert ("lines", CPU) not in summary(30, last=2, lines_until=12).tables
