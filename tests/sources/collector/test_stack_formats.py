"""What py-spy and faulthandler write, and how often py-spy is started."""

import contextlib
import faulthandler
import json
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from kinestream.sources.collector.stacks import schedule
from kinestream.sources.collector.stacks.formats import read_dump, read_recording
from kinestream.sources.collector.stacks.lanes import MAX_HELD, StackLanes
from kinestream.sources.collector.stacks.py_spy import PySpyRun
from kinestream.stream.model.frames import Frame, frames_of
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import FOREVER
from kinestream.stream.model.stacks import StackNeeds, samples_in
from kinestream.stream.model.text import printable

from tests.activities import MS, SECOND
from tests.support import eventually
from tests.test_parsers import damaged

ROOT = Frame("<module>", "/a.py", 1)
FRAMES = st.builds(
    Frame,
    st.text(min_size=1, max_size=5),
    st.sampled_from(["/a b/é.py", "/c(1).py"]),
    st.integers(0, 2),
)


def recording(stacks, thread="thread (7): MainThread"):
    """A sample in each millisecond, in py-spy's form."""
    events, before = [], []
    for at, frames in enumerate([*([Frame(thread), *own] for own in stacks), []]):
        same = next(
            (n for n, (a, b) in enumerate(zip(before, frames, strict=False)) if a != b), None
        )
        same = min(len(before), len(frames)) if same is None else same
        for phase, own in (("E", before[same:]), ("B", frames[same:])):
            events += [
                {
                    "ph": phase,
                    "name": name,
                    "tid": 99,
                    "ts": 1000 * at,
                    "args": {"filename": file, "line": line},
                }
                for name, file, line in own
            ]
        before = frames
    return json.dumps(events).encode()


@pytest.mark.fuzz
@given(st.lists(st.lists(FRAMES, max_size=3), min_size=1, max_size=6))
def test_a_recording_gives_back_the_stack_of_every_sample(stacks):
    seen = read_recording(recording([ROOT, *own] for own in stacks), SECOND)
    for at, own in enumerate(stacks):
        (found,) = [one for one in seen if one.start_ns <= SECOND + at * MS < one.end_ns]
        assert found.thread == (99, 7, "MainThread")
        assert frames_of(found.stack)[1:] == [
            one._replace(function=printable(one[0])) for one in own
        ]


def test_a_stack_that_was_torn_from_its_callers_is_left_out():
    torn, whole = [Frame("<genexpr>", "/b.py", 2)], [ROOT, Frame("f", "/a.py", 3)]
    seen = read_recording(recording([whole, torn, [ROOT]]), 0)
    assert [(one.end_ns, frames_of(one.stack)) for one in seen] == [
        (2 * MS, whole),
        (3 * MS, [ROOT]),
    ]


@pytest.mark.fuzz
@given(damaged(recording([[ROOT], [ROOT, ROOT]])))
def test_a_damaged_recording_is_read_or_refused(data):
    with contextlib.suppress(ValueError):
        assert all(one.start_ns < one.end_ns for one in read_recording(data, 0))


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    with (tmp_path_factory.mktemp("dump") / "text").open("w+b") as file:
        scope = {"dump": lambda: faulthandler.dump_traceback(file)}
        exec(compile("def größe_𝒳():\n    dump()\ngröße_𝒳()", '/x/"é\n.py', "exec"), scope)
        file.seek(0)
        return file.read()


def test_faulthandlers_dump_is_read_with_its_names_as_they_are(dump):
    frames = frames_of(
        {thread.ident: own for thread, own in read_dump(dump)}[threading.get_ident()]
    )
    assert frames[-2] == Frame("größe_X", '/x/"é\\n.py', 2)


@pytest.mark.fuzz
@given(st.data())
def test_a_damaged_dump_gives_stacks_that_can_be_shown(dump, data):
    for _, stack in read_dump(data.draw(damaged(dump[:400]))):
        assert all(line == printable(line) for line in stack.split("\n"))


def test_recordings_are_joined_idle_library_threads_left_out_and_a_backlog_counted():
    lanes = StackLanes(Process(7), {})
    library = Frame("wait", "/usr/lib/python3.12/threading.py", 1)
    lanes.add(read_recording(recording([[library]], "thread (8): tqdm"), SECOND), 20)
    lanes.add(read_recording(recording([[ROOT]] * 50), SECOND), 20)
    lanes.add(read_recording(recording([[ROOT]] * 50), SECOND + 40 * MS), 20)
    lanes.add(read_recording(recording([[ROOT]] * 50), SECOND + 100 * MS), 20)
    samples = samples_in(lanes.take(FOREVER)[0])
    assert (samples["end_ns"] - samples["start_ns"]).tolist() == [50 * MS, 40 * MS, 60 * MS]
    many = ([ROOT._replace(line=at % 2)] for at in range(MAX_HELD + 5))
    lanes.add(read_recording(recording(many), 9 * SECOND), 20)
    rows, (loss,) = lanes.take(FOREVER)
    assert (len(rows), loss.stage, loss.count) == (MAX_HELD, "stacks", 5)


def test_a_gap_between_recordings_goes_to_the_stack_before_it():
    """Or a lock that was taken after the last step would seem to have been seen between steps."""
    lanes = StackLanes(Process(7), {})
    lanes.add(read_recording(recording([[ROOT]] * 50), SECOND), 20)
    (earlier,) = samples_in(lanes.take(FOREVER)[0])["name"]
    lanes.add(read_recording(recording([[ROOT._replace(line=99)]] * 50), SECOND + 200 * MS), 20)
    samples = samples_in(lanes.take(FOREVER)[0])
    assert (samples["start_ns"] - SECOND).tolist() == [50 * MS, 200 * MS]
    assert (samples["end_ns"] - SECOND).tolist() == [200 * MS, 250 * MS]
    assert (samples["name"] == earlier).tolist() == [True, False]


def test_on_a_busy_machine_no_time_has_two_stacks_and_none_is_ahead_of_the_other_activities():
    lanes = StackLanes(Process(7), {})
    lanes.add(read_recording(recording([[ROOT]] * 2000), SECOND), 20)
    lanes.add(read_recording(recording([[ROOT._replace(line=99)]] * 2000), 2 * SECOND), 20)
    taken = [samples_in(lanes.take(clock * SECOND)[0]) for clock in (1, 2, 9)]
    assert [(one["start_ns"] // SECOND).tolist() for one in taken] == [[], [1], [2, 3]]
    assert [(one["end_ns"] // SECOND).tolist() for one in taken] == [[], [2], [3, 4]]


@pytest.mark.parametrize("is_watched", [False, True])
@pytest.mark.parametrize("sample_ms", [0.4, 1.2])
def test_sampling_stays_under_two_percent_of_a_core_whatever_is_asked_of_it(sample_ms, is_watched):
    plan, running, rates, used_ns = schedule.Schedule(20), None, set(), 0
    for now_ns in range(SECOND, 3600 * SECOND, 100 * MS):
        needs = StackNeeds(progress_ns=now_ns, is_overdue=now_ns % (7 * SECOND) < SECOND)
        hz = plan.rate(needs, now_ns, is_watched)
        if not running or plan.is_over(running, hz, now_ns, now_ns * needs.is_overdue, is_watched):
            if running:
                samples = running.hz * (now_ns - running.began_ns) / SECOND
                running.cpu_ns = round((25 + sample_ms * samples) * MS)
                plan.account(running, now_ns)
            running = SimpleNamespace(hz=hz, began_ns=now_ns)
            rates.add(hz)
            used_ns += plan.take_cpu_ns()
    assert 0.01 < used_ns / (3600 * SECOND) < 0.02 and max(rates) == 80


def test_a_slow_recording_leaves_the_time_after_its_successor_began_to_that_one(start):
    job = start(sys.executable, "-c", "print(flush=True); input()")
    job.line()
    target, seen = SimpleNamespace(seen_pid=job.process.pid), {}

    async def run(recording):
        seen[recording.hz] = await recording.run()

    async def hand_over():
        async with trio.open_nursery() as fast_one:
            async with trio.open_nursery() as slow_one:
                slow_one.start_soon(run, slow := PySpyRun(target, 50))
                await slow.ready.wait()
                fast_one.start_soon(run, fast := PySpyRun(target, 200, slow))
                await fast.ready.wait()
                began_ns = time.time_ns()
            fast.stop.set()
        return seen[50] and seen[200] and began_ns

    began_ns = eventually(lambda: trio.run(hand_over), "a sample of each")
    assert seen[50][-1].end_ns <= began_ns < seen[200][-1].end_ns
