"""Idle time, slow steps and stopped steps by line of code, on made-up samples."""

import itertools
import random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kinestream.stream.analysis.incidents.tracker import IncidentTracker
from kinestream.stream.analysis.ranks.rank_stacks import RankStacks
from kinestream.stream.analysis.tables.trimming import trimmed
from kinestream.stream.model.digest import Digest
from kinestream.stream.model.extent import CPU
from kinestream.stream.model.frames import MAX_FRAMES, Frame, line_of, stack_of
from kinestream.stream.model.incident import Incident
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import Rows
from kinestream.stream.model.stacks import (
    THREAD_LANES,
    WORKER_LANES,
    Sample,
    StackProgress,
    ThreadStack,
    ThreadState,
    stack_rows,
)
from kinestream.stream.model.tally import tally_of
from kinestream.stream.recording.summary import ProcessSummary
from kinestream.stream.results import describe
from kinestream.stream.results.flame import describe_flame

from tests.activities import MS, SECOND, Driver, annotation, kernel, span, tables_between

LIBRARY = "/venv/lib/python3.12/site-packages"
STANDARD = "/usr/lib/python3.12"


def stack(function, line=1, *inner):
    return "\n".join(["/app/train.py(90): <module>", f"/app/train.py({line}): {function}", *inner])


def sampled(truth, seed=0, hz=20, lane=THREAD_LANES + 1):
    """As py-spy sees these (end, stack) pairs: at random times, and only where they change."""
    chance, seen, at_ns = random.Random(seed), [], 0
    for end_ns, own in truth:
        while at_ns < end_ns:
            if not seen or seen[-1][1] != own:
                seen.append((at_ns, own))
            at_ns += 1 + round(chance.expovariate(hz) * SECOND)
    ends = [at_ns for at_ns, _ in seen[1:]] + [truth[-1][0]]
    return stack_rows(
        1, [Sample(lane, at, end, own, hz) for (at, own), end in zip(seen, ends, strict=True)]
    )


def play(rows, stacks, lag_ns=4 * SECOND, every_ns=500 * MS):
    """Stacks come in recordings of `lag_ns`, which cut the stack that they end in."""
    driver, end_ns, shipped_ns = Driver(), int(rows["end_ns"].max()), 0
    for at_ns in range(every_ns, end_ns + every_ns, every_ns):
        new = [rows.where((rows["end_ns"] > at_ns - every_ns) & (rows["end_ns"] <= at_ns))]
        if at_ns >= min(shipped_ns + lag_ns, end_ns):
            own = stacks.where((stacks["start_ns"] >= shipped_ns) & (stacks["start_ns"] < at_ns))
            new, shipped_ns = [*new, own], at_ns
        spans = rows.where((rows["start_ns"] < at_ns) & (rows["end_ns"] > at_ns))
        spans = spans.where(spans["kind"] != Kind.KERNEL.value)
        running = rows["start_ns"][(rows["end_ns"] > at_ns) & (rows["kind"] == Kind.KERNEL.value)]
        driver.ship(
            at_ns,
            *new,
            open_spans=[spans],
            stacks=StackProgress(shipped_ns),
            settled_ns=int(running.min(initial=at_ns)),
            final=at_ns >= end_ns,
        )
    return driver


def describe_time(tables, most):
    return msgspec.to_builtins(describe.describe_time(Process(1), ProcessSummary(tables), most))


def by_function(tables, device=0):
    described = describe_time(tables, 10)
    lines = described["lines"] if device == CPU else described["devices"][device]["lines"]
    return {one["function"]: one["total_ns"] for one in lines}


def gpu_bound(steps, stall_at=None):
    """In each step of 50 ms the GPU waits 5 ms for `load`, and the host then waits for the GPU."""
    rows, truth, at_ns = [], [], 0
    for number in range(steps):
        began_ns = at_ns
        if number == stall_at:
            truth.append(
                (at_ns := at_ns + 800 * MS, stack("_save", 31, f"{LIBRARY}/torch/s.py(7): save"))
            )
        rows.append(annotation("load_batch", at_ns, at_ns + 5 * MS))
        truth += [(at_ns + 5 * MS, stack("load", 12)), (at_ns + 50 * MS, stack("read_loss", 40))]
        rows.append(kernel("gemm", at_ns + 5 * MS, at_ns := at_ns + 50 * MS))
        rows.append(annotation(f"ProfilerStep#{number}", began_ns, at_ns, tid=9))
    return Rows.concat(rows), truth


@pytest.mark.parametrize(
    ("file", "is_users"),
    [
        ("/home/a/train.py", True),
        ("/home/a/torch/my_layers.py", True),
        ("/home/a/bin/train.py", True),
        ("train.py", True),
        ("moca/library/pipeline.py", True),
        (f"{LIBRARY}/torch/nn/module.py", False),
        ("/usr/lib/python3/dist-packages/yaml/x.py", False),
        (f"{STANDARD}/threading.py", False),
        ("/opt/lib/python3.14t/queue.py", False),
        ("/venv/bin/vllm", False),
        ("/tmp/torchinductor_a/ab/cab.py", False),
        ("<frozen runpy>", False),
        ("torch/nn/modules/module.py", False),
        ("threading.py", False),
    ],
)
def test_whose_a_frame_is(file, is_users):
    assert Frame("f", file, 1).is_users == is_users


def test_the_line_is_the_users_innermost_frame_or_else_the_librarys():
    library = [f"{LIBRARY}/a.py({at}): f{at}" for at in range(3 * MAX_FRAMES)]
    assert line_of(stack("step", 7, *library[:2])).label == "step (train.py:7)"
    assert line_of("\n".join([*library[:2], "mm"])).label == "f1 (a.py:1)"
    deep = stack_of([*stack("step", 7).split("\n"), *library])
    assert line_of(deep).function == "step" and deep.count("\n") < MAX_FRAMES
    forked = [stack("main"), f"{STANDARD}/multiprocessing/process.py(314): _bootstrap", library[0]]
    assert line_of(stack_of(forked)).function == "f0"


@pytest.mark.parametrize("seed", range(3))
def test_short_gaps_go_to_the_line_that_ran_in_them_and_not_to_the_one_seen_around_them(seed):
    rows, truth = gpu_bound(400)
    tables = play(rows, sampled(truth, seed)).total.tables
    assert by_function(tables) == {"load": pytest.approx(399 * 5 * MS, rel=0.02)}
    wall = {one.function: one.total_ns for one in describe_flame(tables, "wall").frames}
    assert wall["read_loss"] > 4 * wall["load"]


@settings(max_examples=15)
@given(st.integers(0, 99), st.integers(1, 9), st.sampled_from([130 * MS, 500 * MS, 2 * SECOND]))
def test_a_slow_step_waits_for_its_stacks_and_names_its_line(seed, lag_s, every_ns):
    rows, truth = gpu_bound(80, stall_at=40)
    stacks = sampled(truth, seed)
    driver = play(rows, stacks, lag_s * SECOND, every_ns)
    (slow,) = driver.total.incidents
    assert slow.text.startswith("step 40 took 850.0 ms, not 50.0 ms; 800.0 ms went to plain Python")
    assert slow.text.endswith(" ms in `_save` (train.py:31)")
    assert slow.details["line_ns"] == pytest.approx(800 * MS, rel=0.02)
    (line, *_) = describe_time(driver.total.tables, 1)["devices"][0]["lines"]
    assert (line["file"], line["innermost"]["label"]) == ("/app/train.py", "save (s.py:7)")
    assert sum(by_function(driver.total.tables).values()) <= sum(driver.table("idle").values())
    stretch = tables_between(driver.process, [rows, stacks], 5 * MS, 4800 * MS, {0})
    assert by_function(stretch)["_save"] == line["total_ns"]


def test_waiting_for_data_goes_on_into_the_workers():
    rows, truth = gpu_bound(200)
    work = itertools.cycle([stack("decode", 3)] * 3 + [stack("collate", 5)])
    in_workers = sampled([((at + 1) * 110 * MS, next(work)) for at in range(90)], lane=WORKER_LANES)
    tables = play(rows, Rows.concat([sampled(truth), in_workers])).total.tables
    decode, collate = describe_time(tables, 5)["worker_lines"]
    assert (decode["function"], collate["function"]) == ("decode", "collate")
    assert decode["total_ns"] + collate["total_ns"] == pytest.approx(199 * 5 * MS, abs=2)


def test_autograds_thread_has_its_own_stack_in_a_hook_and_otherwise_the_main_threads():
    work = [
        kernel("k", at * SECOND, at * SECOND + MS, launch_tid=2 if at else 1) for at in range(3)
    ]
    samples = [
        Sample(THREAD_LANES + 1, 0, 3 * SECOND, stack("backward"), 20),
        Sample(THREAD_LANES + 2, 1500 * MS, 2 * SECOND, stack("hook"), 20),
    ]
    tables = tables_between(Process(1), [*work, stack_rows(1, samples)], 0, 2001 * MS, {0})
    assert by_function(tables) == {"backward": 1498 * MS, "hook": 500 * MS}


def test_a_lasting_slowdown_names_the_line_that_grew():
    rows, truth, at_ns = [], [], 0
    for number in range(400):
        began_ns = at_ns
        truth.append((at_ns := at_ns + 50 * MS, stack("forward")))
        rows.append(span("aten::mm", began_ns, at_ns))
        if 150 <= number < 300:
            truth.append((at_ns := at_ns + 40 * MS, stack("upload", 77)))
        rows.append(annotation(f"ProfilerStep#{number}", began_ns, at_ns, tid=9))
    answers = IncidentTracker()
    batches = play(Rows.concat(rows), sampled(truth), 2 * SECOND).batches
    began, ended = [one for batch in batches for one in answers.add(batch)]
    assert began.details["line"]["label"] == "upload (train.py:77)"
    assert ended.text.endswith("more of each in plain Python, at `upload` (train.py:77)")


def test_trimming_keeps_the_total_and_gives_up_inner_frames_before_lines():
    times = {stack(f"f{at % 4}", 1, f"{LIBRARY}/a.py({at}): g"): 1 + at for at in range(100)}
    (table,) = trimmed({("lines", 0): tally_of(times)}, 16).values()
    assert len(table.names) <= 16 and "other" not in table.names
    assert sum(table.column().values()) == sum(times.values())


LOCK = stack("sync_weights", 8)
BLOCKED, RUNNING, INPUT = ThreadState.BLOCKED, ThreadState.RUNNING, ThreadState.AWAITS_INPUT


@pytest.mark.parametrize(
    ("trains", "stacks", "state", "hangs_after_s"),
    [
        (True, [LOCK], BLOCKED, 60),
        (False, [LOCK], BLOCKED, 60),
        (False, [LOCK], ThreadState.UNKNOWN, 60),
        (True, [stack("match")], RUNNING, 60),
        (True, [stack("log", 1, f"{STANDARD}/socket.py(7): readinto")], INPUT, 60),
        (True, [], BLOCKED, 60),
        (True, [stack("save_checkpoint")], BLOCKED, 600),
        (True, [stack("evaluate")], RUNNING, 600),
        (True, [stack("score", 1), stack("score", 2), stack("score", 3)], RUNNING, None),
        (True, [stack("dump")], ThreadState.IN_IO, None),
        (True, [], RUNNING, None),
        (
            True,
            [f"{LIBRARY}/ipykernel/a.py(1): start\n{STANDARD}/selectors.py(4): select"],
            INPUT,
            None,
        ),
        (False, [stack("serve", 1, f"{STANDARD}/threading.py(3): wait")], BLOCKED, None),
        (False, [stack("serve")], INPUT, None),
        (False, [stack("between_steps")], BLOCKED, None),
        (False, [], INPUT, None),
    ],
)
def test_which_stops_are_hangs(trains, stacks, state, hangs_after_s):
    hangs = hangs_after_steps(trains, stacks, [state])
    assert [(one.end_ns - 40 * SECOND) / SECOND for one in hangs] == [hangs_after_s][
        : bool(hangs_after_s)
    ]
    for hang in hangs:
        assert hang.details["cause"] == "steps" and "the steps have stopped" in hang.text
        assert not stacks or f"is at {line_of(stacks[0]).in_words}" in hang.text


@pytest.mark.parametrize(
    ("trains", "stacks", "usual", "odd", "is_hang"),
    [
        (False, [stack("serve")], INPUT, RUNNING, False),  # the lull ends
        (False, [stack("serve")], INPUT, BLOCKED, False),  # and it waits for the GIL
        (False, [stack("serve")], INPUT, ThreadState.UNKNOWN, False),  # or exits
        (False, [stack("between_steps")], BLOCKED, RUNNING, False),  # it polls
        (True, [], RUNNING, BLOCKED, False),
        (True, [], RUNNING, INPUT, False),
        (True, [], BLOCKED, RUNNING, True),
        (False, [LOCK], BLOCKED, INPUT, True),
    ],
)
def test_one_odd_reading_of_the_thread_changes_no_verdict(trains, stacks, usual, odd, is_hang):
    hangs = hangs_after_steps(trains, stacks, [usual] * 11 + [odd])
    assert [one.end_ns for one in hangs] == [100 * SECOND] * is_hang


def test_a_thread_that_blocks_after_a_long_lull_hangs_once_it_has_for_most_of_the_limit():
    (hang,) = hangs_after_steps(False, [], [INPUT] * 100 + [BLOCKED] * 100)
    assert hang.end_ns == (540 + 55) * SECOND


@pytest.mark.parametrize(("later", "is_hang"), [(stack("score", 2), False), (stack("score"), True)])
def test_a_stop_is_judged_once_the_stacks_of_its_end_have_come(later, is_hang):
    driver, lane = after_steps(trains=True, has_stacks=True), THREAD_LANES + 1
    early = stack_rows(1, [Sample(lane, 40 * SECOND, 80 * SECOND, stack("score"), 20)])
    driver.ship(80 * SECOND, early, stacks=StackProgress(80 * SECOND, thread=RUNNING))
    driver.ship(100 * SECOND, stacks=StackProgress(80 * SECOND, thread=RUNNING))
    assert (
        not driver.total.incidents
        and driver.analyser.detectors.stack_needs.until_ns == 100 * SECOND
    )
    late = stack_rows(1, [Sample(lane, 80 * SECOND, 101 * SECOND, later, 20)])
    driver.ship(101 * SECOND, late, stacks=StackProgress(101 * SECOND, thread=RUNNING))
    assert len(driver.total.incidents) == is_hang


@pytest.mark.parametrize("lingers_s", [0, 3])
@pytest.mark.parametrize("is_hang", [False, True])
def test_a_servers_first_thread_is_judged_once_that_of_its_last_step_has_ended(lingers_s, is_hang):
    driver = Driver()
    for number in range(40):
        at_ns, end_ns = number * SECOND, (number + 1) * SECOND
        driver.ship(end_ns, annotation(f"ProfilerStep#{number}", at_ns, end_ns, tid=2))
    last = Sample(THREAD_LANES + 2, 40 * SECOND, (40 + lingers_s) * SECOND, stack("handle"), 20)
    first = LOCK if is_hang else stack("serve", 1, f"{STANDARD}/selectors.py(4): select")
    for end_ns in range(45 * SECOND, 120 * SECOND, 5 * SECOND):
        seen = [Sample(THREAD_LANES + 1, end_ns - 5 * SECOND, end_ns, first, 20)]
        seen += [last] * (end_ns == 45 * SECOND)
        driver.ship(end_ns, stack_rows(1, seen), stacks=StackProgress(end_ns))
    assert [one.type for one in driver.total.incidents] == ["hang"] * is_hang


def after_steps(trains, has_stacks):
    """40 of a second each."""
    driver, lane = Driver(), THREAD_LANES + 1
    ending = "Optimizer.step#SGD.step" if trains else "work"
    for number in range(40):
        at_ns, end_ns = number * SECOND, (number + 1) * SECOND
        seen = [Sample(lane, at_ns, end_ns, stack("between_steps"), 20)] * has_stacks
        own = annotation(f"ProfilerStep#{number}", at_ns, end_ns), annotation(ending, at_ns, end_ns)
        driver.ship(end_ns, *own, stack_rows(1, seen))
    return driver


def hangs_after_steps(trains, stacks, states):
    """Each of the stacks and states comes in turn, for 5 s at a time."""
    driver, lane = after_steps(trains, bool(stacks)), THREAD_LANES + 1
    times = range(40 * SECOND, 700 * SECOND, 5 * SECOND)
    for at_ns, own, state in zip(times, itertools.cycle(stacks or [""]), itertools.cycle(states)):
        seen = [Sample(lane, at_ns, end_ns := at_ns + 5 * SECOND, own, 20)] * bool(own)
        driver.ship(end_ns, stack_rows(1, seen), stacks=StackProgress(end_ns, thread=state))
    return driver.total.incidents


@pytest.mark.parametrize(
    ("places", "causes", "stuck"),
    [
        ("wwlw", ["collective", "collective", None, "collective"], [2]),
        ("wl", ["gpu", "steps"], [1]),
        ("www", ["collective", None, "collective"], []),
        ("lll", ["steps"] * 3, [0, 1, 2]),
        ("wl", [None, None], []),
    ],
)
def test_the_odd_rank_out_comes_first(places, causes, stuck):
    found, ranks = RankStacks(), [Process(at, rank=at) for at in range(len(places))]
    for process, place, cause in zip(ranks, places, causes, strict=True):
        hang = cause and Incident("hang", 0, 1, "", {"cause": cause})
        found.add(
            process, Digest(0, 1, hang=hang, stacks=[ThreadStack("main", stack(place), 0, 1)])
        )
    named = found.stuck(ranks)
    assert [one.rank for one in named] == stuck
    groups = found.groups(ranks, named, 8, 1)
    assert len(groups) == len(set(places)) and (not stuck or groups[0]["ranks"] == stuck)


def test_a_stack_that_began_in_start_up_and_never_changes_explains_the_short_waits_after_it():
    ends = range(30 * MS, 3 * SECOND, 30 * MS)
    rows = [span("aten::mm", end - 2 * MS, end) for end in ends]
    rows += [annotation(f"ProfilerStep#{n}", end - 30 * MS, end) for n, end in enumerate(ends)]
    stacks = stack_rows(1, [Sample(THREAD_LANES + 1, 10 * MS, ends[-1], "/app/a.py(1): load", 20)])
    tables = play(Rows.concat(rows), stacks).total.tables
    assert sum(tables["lines", CPU].column().values()) > 0.9 * ends[-1]
