"""Which of a job's marks, optimizers and own annotations end its steps."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kinestream.stream.link.steps import Steps
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.metadata import UNFINISHED
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import FOREVER, Rows

from tests.activities import annotation, span


def rows_of(script):
    """A letter is an optimizer, a digit one of class a, `m` a mark, and `[ ]` the job's step.

    `<` is a backward pass, `(` one in a job with no optimizer, `r` a replayed optimizer.
    `/` and `{` are the same two of `torch.autograd.grad`.
    """
    marks, own, began = itertools.count(), itertools.count(), 0
    for at, sign in enumerate(script, 1):
        if sign == "[":
            began = 10 * at
        elif sign == "]":
            yield annotation(f"ProfilerStep#{next(own)}", began, 10 * at)
        elif sign in "<(/{":
            flags = [b'"Without optimizer":true'] * (sign in "({")
            metadata = b",".join(flags + [b'"Returns gradients":true'] * (sign in "/{"))
            yield span("kinestream.backward", 10 * at - 5, 10 * at, Kind.OTHER, metadata=metadata)
        elif sign == "r":
            metadata = b'"Graph replay":true'
            yield annotation("Optimizer.step#a.step", 10 * at, 10 * at, metadata=metadata)
        elif sign == ".":
            continue
        elif sign in "mv":
            name = "kinestream.step" if sign == "m" else "kinestream.model_step"
            yield span(name, 10 * at, 10 * at, Kind.INSTANT, metadata=b'"step":%d' % next(marks))
        else:
            name, number = ("a", int(sign)) if sign.isdigit() else (sign, 0)
            metadata = b'"Optimizer number":%d' % number
            yield annotation(f"Optimizer.step#{name}.step", 10 * at - 5, 10 * at, metadata=metadata)


def steps_of(script, cuts):
    """All that count, with the process's activities shipped up to each of the cuts in turn."""
    steps, rows, found = Steps(Process(1, started_ns=0)), Rows.concat(rows_of(script)), []
    # The job's steps follow each other within microseconds, so none is cut between them.
    times = [10 * cut + 1 for cut in sorted(cuts) if script[cut - 1 : cut + 1] != "]["]
    for since, until in itertools.pairwise([0, *times, FOREVER]):
        ended = rows.where((rows["end_ns"] > since) & (rows["end_ns"] <= until))
        still = rows.where((rows["start_ns"] < until) & (rows["end_ns"] > until))
        for part in steps.feed(ended, False, still, final=until == FOREVER):
            columns = (part[name].tolist() for name in ("start_ns", "end_ns", "name", "metadata"))
            found += [
                one[:2]
                for one in zip(*columns, strict=True)
                if one[2].startswith("Profiler") and UNFINISHED not in one[3]
            ]
    return sorted(found)


@pytest.mark.parametrize(
    ("script", "count"),
    [
        ("[a][a][a][]" + "a" * 30, 33),
        ("aaaaa[a][a][]a", 8),
        ("[aa][aa][a]", 3),
        ("aaaaabbbbbb", 11),
        ("aaaaabb", 7),
        ("01234567" * 10, 10),
        ("ab" * 10, 10),
        ("0" * 5 + "1" * 5, 10),
        ("mmm" + "a" * 40, 43),
        ("m" + ("a" * 20 + "m") * 3, 4),
        ("av" * 5, 5),
        ("<0123" * 10, 10),  # ZeRO-3
        ("<aaaa" * 10, 10),
        ("...<a" * 5 + "...<" * 3 + "...<a" * 5, 13),  # a loss scaler skips three
        ("...<" * 3 + "...<a" * 5, 8),  # at the start
        ("<<<<a" * 4 + "<<<<" + "<<<<a" * 3, 8),  # with gradient accumulation
        ("<<<<a" * 4 + "<<a" + "<<<<a" * 3, 8),  # an epoch's last is shorter
        ("<<a<<<a<<<<a<<a<<<<<<a<<<a", 6),  # as many as fill a batch
        ("......<a" * 5 + "......<<a" + "......<a" * 3, 9),  # a gradient on the side
        ("<a<b" * 6 + "<a", 7),  # a GAN
        ("<a" * 3 + "r" * 5, 8),
        ("<a" * 3 + "a" * 70, 73),  # its gradients now come from elsewhere
        ("<a" * 5 + "./" * 9 + "<a" * 5, 10),  # an evaluation with gradients of its inputs
        ("<a" * 5 + ".<" * 300 + "<a" * 5, 10),
        (("<" * 320 + "a") * 3, 3),
        ("/a" * 6, 6),
        ("<a" * 3 + "/a" * 4, 7),
        ("{{(" * 8, 8),  # derivatives in the loss
        ("{" * 8, 8),
        ("(" * 12, 12),
        ("((", 0),
        ("<" * 12, 12),  # its optimizer is never called
        ("((((" + "<a" * 5, 9),
        ("(m" * 6, 6),
        ("[(][(][]" + "(" * 10, 12),
    ],
)
@given(cuts=st.sets(st.integers(1, 100), max_size=6))
def test_steps_go_on_when_their_source_stops_and_count_once(script, count, cuts):
    found = steps_of(script, cuts)
    assert len(found) == count
    assert all(one[1] <= following[0] for one, following in itertools.pairwise(found))
