"""A summary from digests, when stacks come six seconds at a time."""

from kinestream.sinks.websocket.timeline.overview import describe_summary
from kinestream.stream.model.digest import CPU, Digest
from kinestream.stream.model.process import Process
from kinestream.stream.model.tally import tally_of
from kinestream.stream.recording.digest_history import DigestHistory
from kinestream.tools import terminal

from tests.activities import SECOND


def summary(seconds, last, lines_until=99):
    history = DigestHistory()
    for second in range(1, seconds + 1):
        tables = {("idle", CPU): tally_of({"python:": SECOND})}
        if second % 6 == 0 and second <= lines_until:
            tables["lines", CPU] = tally_of({f"/app/train.py({second}): load": 6 * SECOND})
        history.add(Digest((second - 1) * SECOND, second * SECOND, tables))
    asked = (seconds - last) * SECOND + 1, seconds * SECOND
    (own,) = describe_summary({Process(1): history.between(*asked)}, *asked, False)["processes"]
    return own


def test_a_short_stretch_always_has_the_latest_lines_and_says_what_they_are_for():
    for seconds in (12, 16):
        own = summary(seconds, last=2)
        assert own["main_thread"][0]["total_ns"] == 2 * SECOND
        assert [(one["line"], one["total_ns"]) for one in own["lines"]] == [(12, 6 * SECOND)]
        assert own["lines_ns"] == [6 * SECOND, 12 * SECOND]
    assert "the latest 6 s" in next(terminal.late_stack_lines([own])).plain


def test_a_long_stretch_needs_no_such_note_and_old_lines_do_not_stay():
    own = summary(62, last=59)
    assert len(own["lines"]) > 1 and "lines_ns" not in own
    assert not list(terminal.late_stack_lines([own]))
    assert summary(30, last=2, lines_until=12)["lines"] == []
