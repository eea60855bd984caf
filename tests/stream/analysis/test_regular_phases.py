"""What returns regularly is told once, and again only when it is slow. Causes are planted."""

from unittest import mock

import pytest
from kinestream.stream.analysis.incidents.tracker import IncidentTracker
from kinestream.stream.link.boundaries import WITHOUT_OPTIMIZER
from kinestream.stream.link.steps import STEP_TID
from kinestream.stream.model.extent import CPU
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.process import COLLECTOR, Process
from kinestream.stream.model.stacks import THREAD_LANES, TRACED_CATEGORY, Sample, stack_rows
from kinestream.stream.wire.nats.packed_digests import pack_digest, unpack_digest
from kinestream.tools.bench.alarms.days import DAYS, play

from tests.activities import MS, SECOND, Driver, annotation, kernel, span

STEP_NS, LOOP = 100 * MS, "/app/train.py(5): main"
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"


def in_function(name, start, end, hz=20):
    return stack_rows(
        1, [Sample(THREAD_LANES + 1, start, end, f"{LOOP}\n/app/x.py(9): {name}", hz)]
    )


SHOWN_BY = {
    "stacks": in_function,
    "forward": in_function,  # of every step, with "stacks"
    "traced calls": lambda name, start, end: span(
        f"x.py(9): {name}", start, end, Kind.OTHER, category=TRACED_CATEGORY
    ),
    "annotation": lambda name, start, end: annotation(name, start, end, id=start),
    "loader": lambda _, start, end: annotation("enumerate(DataLoader)#next", start, end),
    "nothing": lambda _, start, end: span("aten::empty", start, start + 1),
    "few stacks": lambda name, start, end: in_function("log", start, end, hz=1),
}


def train(extras, shown_by="stacks", steps=70, **options):
    """`extras` has, for some steps, each function that runs before it and its seconds."""
    driver, now, rows = Driver(**options), SECOND, []
    for number in range(steps):
        began = now
        for name, seconds, *how in extras.get(number, ()):
            show, start, now = (
                SHOWN_BY[how[0] if how else shown_by],
                now,
                now + int(seconds * SECOND),
            )
            rows.append(show(name, start, now))
        if shown_by == "stacks":
            rows.append(SHOWN_BY["forward"]("forward", now, now + STEP_NS))
        now += STEP_NS
        rows.append(annotation(f"ProfilerStep#{number}", began, now))
        if number % 5 == 4:
            driver.ship(now, *rows)
            rows = []
    driver.ship(now + 1, *rows, final=True)
    return driver.total


def told(digest):
    return [incident.details["step"] for incident in digest.incidents]


def at(name, seconds_by_step):
    return {number: [(name, seconds)] for number, seconds in seconds_by_step.items()}


@pytest.mark.parametrize("shown_by", ["stacks", "annotation", "loader", "nothing"])
def test_a_phase_is_told_once_counted_and_told_again_when_it_is_slow(shown_by):
    digest = train(at("score", {10: 3, 20: 2, 30: 2.2, 40: 9, 50: 1.9, 60: 2}), shown_by)
    assert told(digest) == [10, 40]
    assert digest.incidents[1].details["phase_usual_ns"] == 2.2 * SECOND
    counted = unpack_digest(pack_digest(digest)).tables["regular_phases", CPU]
    assert counted.values.tolist() == [[5, pytest.approx(11.1 * SECOND)]]
    assert (counted.names == ["score"]) == (shown_by in ("stacks", "annotation"))


@pytest.mark.parametrize(
    ("shown_by", "expected"),
    [("stacks", [13]), ("annotation", [13]), ("loader", [13, 19, 41]), ("nothing", [13, 19, 41])],
)
def test_with_no_beat_only_its_own_code_makes_a_phase(shown_by, expected):
    assert told(train(at("score", {13: 2, 19: 2.2, 41: 1.9}), shown_by)) == expected


def test_a_file_with_traced_calls_has_its_phases_by_their_code():
    extras = at("save", {13: 2, 19: 2.2, 41: 1.9}) | at("fetch", {30: 2})
    digest = train(extras, "traced calls")
    assert told(digest) == [13, 30]
    assert digest.tables["regular_phases", CPU].names == ["save (x.py:9)"]


@pytest.mark.parametrize(
    ("has_optimizer", "frames", "is_lull"),
    [
        (False, ["selectors.py(4): select"], True),
        (False, ["queue.py(4): Queue.get", "threading.py(9): wait"], True),
        (False, ["concurrent/futures/thread.py(4): _worker"], True),
        (False, ["subprocess.py(4): run", "selectors.py(4): select"], False),
        (False, ["socket.py(4): readinto"], False),
        (True, ["queue.py(4): Queue.get"], False),
    ],
)
def test_only_a_job_with_no_optimizer_can_have_a_lull(has_optimizer, frames, is_lull):
    driver, now = Driver(), SECOND
    for number in range(20):
        began, now = now, now + (3 * SECOND if number == 10 else STEP_NS)
        stack = "\n".join([LOOP, *(f"/lib/python3.12/{frame}" for frame in frames)])
        notes = b"" if has_optimizer else WITHOUT_OPTIMIZER
        step = annotation(f"ProfilerStep#{number}", began, now, tid=STEP_TID, metadata=notes)
        samples = [Sample(THREAD_LANES + 1, began, now, stack if number == 10 else LOOP, 20)]
        driver.ship(now, step, stack_rows(1, samples), final=number == 19)
    assert told(driver.total) == [10] * (not is_lull)
    assert driver.total.steps[-1].load == (0 if is_lull else 1)


def test_stalls_of_other_code_or_of_other_lengths_are_each_told():
    assert told(train(at("upload", {10: 2}) | at("lock", {20: 2}))) == [10, 20]
    assert told(train(at("upload", {13: 2, 19: 6, 41: 0.7}))) == [13, 19, 41]


def test_two_stalls_that_are_alike_by_chance_hide_no_others():
    assert told(train(at("upload", {13: 2, 19: 2.1, 41: 0.7, 47: 3.5}))) == [13, 41, 47]


@pytest.mark.parametrize("shown_by", ["stacks", "annotation"])
def test_two_phases_that_meet_in_a_step_are_no_news_but_a_stall_beside_them_is(shown_by):
    extras = at("score", dict.fromkeys(range(10, 70, 10), 2))
    for number in (15, 30, 45, 60):
        extras.setdefault(number, []).append(("persist", 3))
    extras[50].append(("upload", 4))
    digest = train(extras, shown_by)
    assert told(digest) == [10, 15, 50]
    assert digest.tables["regular_phases", CPU].column(0) == {"score": 6, "persist": 4}


def meeting(score, persist, step, seen):
    """Both come regularly, and meet in steps 30 and 60. `seen` is what the stacks show in one."""
    extras = at("score", dict.fromkeys(range(10, 70, 10), score))
    for number in (15, 30, 45, 60):
        extras.setdefault(number, []).append(("persist", persist))
    digest = train(extras | {step: seen})
    return told(digest), digest.tables["regular_phases", CPU].column(0)


@pytest.mark.parametrize("step", [30, 60])
@pytest.mark.parametrize(
    "seen",
    [
        [("score", 1.2)],
        [("score", 1.05), ("persist", 0.15)],
        [("score", 0.5, "nothing"), ("persist", 0.7)],
        [("forward", 0.4), ("score", 0.1), ("persist", 0.7)],
        [("score", 1.2, "nothing")],
    ],
)
def test_phases_that_meet_while_the_sampler_is_starved_are_known_by_the_clock(step, seen):
    assert meeting(0.5, 0.7, step, seen) == ([10, 15], {"score": 6, "persist": 4})


@pytest.mark.parametrize(
    ("seconds", "seen", "expected"),
    [
        ((0.5, 0.7), [("persist", 0.8)], ([10, 15], {"score": 5, "persist": 4})),
        ((0.5, 0.7), [("score", 2), ("persist", 0.7)], ([10, 15, 60], {"score": 5, "persist": 4})),
        ((5, 7), [("score", 12)], ([10, 15, 60], {"score": 5, "persist": 3})),
    ],
)
def test_a_phase_that_stays_away_or_is_slow_is_not_put_down_to_a_gap(seconds, seen, expected):
    assert meeting(*seconds, 60, seen) == expected


@pytest.mark.parametrize("early_ns", [1, 3 * MS, 15 * MS])
def test_a_phase_that_opens_its_step_is_known_though_its_stack_is_stamped_early(early_ns):
    def early(name, start, end):
        return in_function(name, start - early_ns, end - early_ns)

    with mock.patch.dict(SHOWN_BY, stacks=early, forward=early):
        assert told(train(at("score", {13: 2, 19: 2.2, 41: 1.9}))) == [13]
        assert meeting(0.5, 0.7, 15, [("persist", 0.7)]) == ([10, 15], {"score": 6, "persist": 4})


@pytest.mark.parametrize("ordinary_ms", [(-9, 65), (85, 100)])
def test_one_ordinary_stack_beside_either_visit_is_enough_to_name_a_phase(ordinary_ms):
    """Of the one step between the first two visits, which lasts 100 ms."""

    def seen_once(name, start, end):
        if start != 4 * SECOND + STEP_NS:
            return SHOWN_BY["nothing"](name, start, end)
        return in_function(name, *(start + ms * MS for ms in ordinary_ms))

    with mock.patch.dict(SHOWN_BY, forward=seen_once):
        digest = train(at("score", {10: 2, 12: 2}), steps=20)
    assert digest.tables["regular_phases", CPU].names == ["score"]


def test_a_phase_is_not_blamed_for_a_stall_of_ordinary_code_in_its_step():
    extras = at("score", dict.fromkeys(range(10, 70, 10), 2))
    extras[40].append(("forward", 5))
    digest = train(extras)
    assert told(digest) == [10, 40] and "phase" not in digest.incidents[1].details
    assert digest.tables["regular_phases", CPU].column(0) == {"score": 6}


def test_a_short_phase_is_counted_beside_a_long_one():
    seen = [("score", 0.5), ("persist", 9)]
    assert meeting(0.5, 8, 60, seen) == ([10, 15], {"score": 6, "persist": 4})


def test_a_phase_whose_stack_is_drawn_out_over_the_next_steps_does_not_become_ordinary():
    def drawn_out(name, start, end):
        return in_function(name, start, end + 8 * STEP_NS)

    def seen_until_then(name, start, end):
        is_in_gap = 2 * SECOND < start < 4.8 * SECOND
        return SHOWN_BY["nothing"](name, start, end) if is_in_gap else in_function(name, start, end)

    with mock.patch.dict(SHOWN_BY, gap=drawn_out, forward=seen_until_then):
        digest = train(at("score", {20: 2, 30: 2}) | {10: [("score", 2, "gap")]})
    assert digest.tables["regular_phases", CPU].column(0) == {"score": 3}


@pytest.mark.parametrize("users_code_is_in", ["phases", "ordinary steps"])
def test_phases_in_a_library_are_told_apart_whichever_stacks_end_in_users_code(users_code_is_in):
    def in_library(name, start, end):
        calls = ["train", "loop", "epoch", *["_hooks"] * (name != "forward"), name]
        frames = [LOOP, *(f"/lib/python3.11/trainer.py(2): {call}" for call in calls)]
        if (name == "forward") == (users_code_is_in == "ordinary steps"):
            frames.append(f"/app/model.py(9): my_{name}")
        return stack_rows(1, [Sample(THREAD_LANES + 1, start, end, "\n".join(frames), 20)])

    extras = at("score", {10: 2, 20: 2, 30: 2}) | at("persist", {13: 2.1, 26: 2.1})
    with mock.patch.dict(SHOWN_BY, stacks=in_library, forward=in_library):
        digest = train(extras)
    assert told(digest) == [10, 13]
    assert sorted(digest.tables["regular_phases", CPU].column(0).values()) == [2, 3]


def test_a_frequent_phase_is_counted_each_time_and_hides_no_stall():
    extras = at("rollout", dict.fromkeys(range(6, 70, 6), 1)) | at("upload", {40: 1.5})
    digest = train(extras)
    assert told(digest) == [6, 40]
    assert digest.tables["regular_phases", CPU].column(0) == {"rollout": 11}


def test_a_phase_that_is_known_only_by_its_caller_takes_no_others_time():
    def under_one_caller(name, start, end):
        return in_function(f"hooks\n/lib/python3.11/y.py(2): {name}", start, end)

    extras = {number: [("score", 2, "caller")] for number in range(10, 70, 10)}
    extras[15] = [(name, 0.15, "caller") for name in ("encode", "pack", "write")]
    with mock.patch.dict(SHOWN_BY, caller=under_one_caller):
        assert told(train(extras)) == [10, 15]


@pytest.mark.parametrize("unclear", [10, 20, 30])
def test_a_visit_with_too_few_samples_is_known_by_its_beat(unclear):
    extras = at("score", {10: 2, 20: 2, 30: 2, 40: 2})
    assert told(train(extras | {unclear: [("score", 2, "few stacks")]})) == [10]


@pytest.mark.parametrize("unclear", [(10, 20), (10, 20, 30), (10, 20, 30, 40)])
def test_a_phase_that_was_learned_without_its_code_is_no_news_once_that_is_seen(unclear):
    extras = at("score", dict.fromkeys(range(10, 70, 10), 2))
    extras |= {number: [("score", 2, "nothing")] for number in unclear}
    stall = at("fetch", {unclear[-1] + 4: 2})  # as long, but off the beat
    assert told(train(extras | stall)) == [10, *stall]


def test_a_long_phase_is_no_hang_once_it_is_due_unless_it_outlasts_itself():
    driver, now = Driver(hang_seconds=10), SECOND
    for number in range(65):
        began = now
        for _ in range({15: 20, 30: 20, 45: 20, 60: 60}.get(number, 0)):
            driver.ship(now := now + SECOND, in_function("collect", now - SECOND, now))
        rows = annotation("Optimizer.step#SGD.step", now, now + STEP_NS)
        step = annotation(f"ProfilerStep#{number}", began, now + STEP_NS)
        driver.ship(now := now + STEP_NS, rows, step, in_function("forward", now - STEP_NS, now))
    driver.ship(now + 1, final=True)
    kinds = [incident.type for incident in driver.total.incidents]
    assert kinds == ["hang", "hang_ended"] * 2


class Ranks:
    def __init__(self, count, **options):
        processes = (
            Process(1, rank=rank, world_size=count, origin=COLLECTOR) for rank in range(count)
        )
        self.drivers = [Driver(process, **options) for process in processes]
        self.tracker, self.now, self.number, self.told = IncidentTracker(), SECOND, 0, []

    def ship(self, rank, *rows, **more):
        batch = self.drivers[rank].ship(self.now, *rows, **more)
        self.told += self.tracker.add(batch)
        return batch

    def steps(self, count, **late):
        """Each keyword is a function, with the rank that spends two seconds in it."""
        for _ in range(count):
            began, self.now = self.now, self.now + STEP_NS + 2 * SECOND * bool(late)
            for rank in range(len(self.drivers)):
                own = [name for name, whose in late.items() if whose == rank]
                rows = [SHOWN_BY[name](name, began, self.now - STEP_NS) for name in own]
                entered = self.now - STEP_NS if own else began
                rows += [in_function("forward", entered, self.now)]
                rows += [kernel("gemm", entered, entered + 90 * MS)]
                rows += [kernel(NCCL, entered + 90 * MS, self.now)]
                self.ship(rank, *rows, annotation(f"ProfilerStep#{self.number}", began, self.now))
            self.number += 1
        return self


def test_one_stall_is_one_incident_of_the_rank_that_the_others_wait_for():
    (stall,) = Ranks(4).steps(10).steps(1, loader=2).steps(40).told
    assert (stall.rank, stall.details["cause"]) == (2, "data_loading")
    assert stall.details["seen_by"] == [0, 1, 2, 3] and stall.text.endswith("on 3 more ranks)")


def test_two_ranks_that_stall_in_their_own_ways_are_two_incidents():
    told = Ranks(4).steps(10).steps(1, loader=2, stacks=1).steps(40).told
    assert sorted(incident.rank for incident in told) == [1, 2]


@pytest.mark.parametrize("gaps", [(7, 18, 40), (7, 8, 40), (25, 47, 40)])
def test_ranks_that_wait_for_anothers_phase_are_not_told_of_it_again(gaps):
    ranks = Ranks(3).steps(10)
    for gap in gaps:
        ranks.steps(1, stacks=0).steps(gap)
    assert [(incident.rank, incident.details["step"]) for incident in ranks.told] == [(0, 10)]


@pytest.mark.parametrize("late_in", ["loader", "stacks", "annotation"])
def test_a_rank_with_a_frequent_phase_is_a_straggler_only_once_late_in_every_step(late_in):
    ranks = Ranks(3).steps(10)
    for _ in range(8):
        ranks.steps(1, stacks=0).steps(19)
    ((standing,),) = (job.stragglers for job in ranks.tracker.jobs.values())
    assert standing.rank == 0 and [incident.type for incident in ranks.told] == ["slow_step"]
    ranks.steps(10, **{late_in: 0})
    assert [own.rank for own in ranks.told if own.type == "straggler"] == [0]


@pytest.mark.parametrize(("working_seconds", "hangs"), [(60, 0), (25, 1), (0, 1)])
def test_ranks_hang_only_once_the_rank_that_they_wait_for_has_stopped(working_seconds, hangs):
    ranks, began = Ranks(3, hang_seconds=10), SECOND
    for second in range(60):
        ranks.now += SECOND
        work = [span("aten::mm", ranks.now - MS, ranks.now)] * (second < working_seconds)
        ranks.ship(0, *work, span("aten::log", ranks.now - MS, ranks.now, tid=9))
        for rank in (1, 2):
            batch = ranks.ship(
                rank, open_spans=[annotation("gloo:barrier", began, ranks.now, tid=5)]
            )
            if second < working_seconds:
                assert not (ranks.told or (batch.digest and batch.digest.hang))
    assert [incident.type for incident in ranks.told] == ["hang"] * hangs


@pytest.mark.parametrize("day", DAYS)
def test_the_faults_of_a_simulated_half_hour_are_found_and_little_else(day):
    score = play(day, seed=5, hours=0.5, faults=4)
    assert score.planted and not score.missed
    assert len(score.false_alarms) <= (3 if day == "training" else 0)  # the first of each phase
