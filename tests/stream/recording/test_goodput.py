"""Goodput, against what made-up jobs have written down of their own time."""

import itertools
import random
import shutil
from collections import Counter

import kinestream
import msgspec
import pytest
from kinestream.sources.store.recording import StoreRecording
from kinestream.sources.store.store import Store
from kinestream.stream.analysis.time.purposes import purpose_of_name, purpose_of_stack
from kinestream.stream.model.batch import Batch
from kinestream.stream.model.digest import Digest, Step
from kinestream.stream.model.interruption import Interruption, joined
from kinestream.stream.model.losses import Loss
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import NO_ROWS
from kinestream.stream.recording import progress
from kinestream.stream.recording.goodput import goodput_of
from kinestream.stream.recording.memory import MemoryRecording
from kinestream.stream.runtime.status import Status

from tests.activities import MS, SECOND, metrics_sink
from tests.made_up_training import Cluster
from tests.random_jobs import relayed
from tests.stores import START

TWICE = "repeated_steps"


def parts_of(goodput):
    goodput = msgspec.to_builtins(goodput)
    parts = goodput["lost_ns"] | {"productive": goodput["productive_ns"]}
    assert sum(parts.values()) == goodput["wall_ns"] and min(parts.values()) >= 0
    return {part: time_ns for part, time_ns in parts.items() if time_ns}


def assert_true_to(cluster, recording=None):
    found = goodput_of(recording or cluster.memory)
    assert parts_of(found) == pytest.approx(dict(+cluster.truth), abs=MS)
    return found


def crashed_and_resumed(folder=None, **options):
    cluster = Cluster(folder)
    first = cluster.run(**options).steps(20).spend("evaluation", 1.5, "evaluate").steps(10)
    first.spend("checkpoints", 1.5, "save_checkpoint").steps(10, TWICE)
    first.spend("evaluation", 1.5, "evaluate").steps(10, TWICE).crash()
    cluster.wait(7)
    second = cluster.run(**options).steps(30).spend("checkpoints", 1.5, "save_checkpoint")
    second.steps(30).spend("checkpoints", 1.5, "save_checkpoint").end()
    return cluster


def test_a_crash_costs_the_steps_since_the_last_checkpoint():
    found = assert_true_to(crashed_and_resumed(ranks=2, gpu=True))
    assert (found.productive_steps, found.repeated_steps) == (90, 20)
    assert (found.restarts, found.checkpoints) == (1, 3)
    assert "after 30 of its steps" in found.assumption and "20 steps twice" in found.assumption
    assert found.gpu_hours == pytest.approx(2 * found.wall_ns / 3600e9)
    hours = found.productive_gpu_hours + sum(found.lost_gpu_hours.values())
    assert hours == pytest.approx(found.gpu_hours)

    def expected_loss_s(interval):  # of 110 steps, with one crash anywhere in an interval
        return 110 / interval * 1.5 + interval / 2 * 0.1

    assert found.best_checkpoint_interval_steps == min(range(1, 110), key=expected_loss_s)


def test_memory_the_store_a_hub_and_the_metrics_agree(tmp_path, cli):
    cluster, hub, status = crashed_and_resumed(tmp_path, ranks=2), MemoryRecording(), Status()
    live = msgspec.to_builtins(assert_true_to(cluster))
    assert kinestream.report(tmp_path)["goodput"] == live
    crash = next(own for own in cluster.batches if own.incidents and not own.digest)
    for taken, _ in relayed(cluster.batches, is_summary=True):
        batch = taken.batch
        if batch.final and batch.process.pid == crash.process.pid:
            batch = Batch(batch.process, NO_ROWS, crash.clock_ns, incidents=crash.incidents)
            hub.add(batch, None)
        hub.add(taken.batch, None)
    assert_true_to(cluster, hub)
    status.recording = cluster.memory
    scraped = metrics_sink(status).snapshot()().decode()
    assert 'kinestream_goodput_seconds{group="llm",part="downtime"} 7' in scraped
    assert 'kinestream_goodput_repeated_steps{group="llm"} 20' in scraped
    printed = " ".join(cli("report", tmp_path).succeeds().stdout.split())
    assert "steps done twice 20 2.0 s" in printed and "a checkpoint every 57 steps" in printed


def test_a_healthy_job_loses_only_its_start_up():
    cluster = Cluster()
    cluster.run().steps(80).end()
    found = assert_true_to(cluster)
    assert (found.productive_steps, found.assumption) == (80, "")
    assert found.best_checkpoint_interval_ns is None


@pytest.mark.parametrize(
    "how",
    [
        {"function": "evaluate_actions"},
        {"function": "checkpoint_block"},
        {"op": "aten::linear"},  # a frozen teacher
    ],
)
def test_what_every_step_does_is_neither_an_evaluation_nor_a_checkpoint(how):
    cluster = Cluster()
    cluster.run().steps(20, **how).spend("stalls", 2, **how).steps(20, **how).end()
    assert not assert_true_to(cluster).checkpoints


@pytest.mark.parametrize(
    ("part", "seconds", "how"),
    [
        ("checkpoints", 0.005, {"saves": True}),
        ("checkpoints", 0.05, {"function": "save_model"}),
        ("checkpoints", 0.01, {"span_name": "Checkpoint"}),
        ("checkpoints", 2, {"function": "evaluate", "saves": True}),
        ("checkpoints", 2, {"saves": True, "rank": 0}),
        ("checkpoints", 2, {"saves": True, "rank": 2}),
        ("evaluation", 0.1, {"span_name": "validation"}),
        ("evaluation", 2, {"function": "score", "op": "aten::linear"}),
        ("compilation", 2, {"span_name": "torch.compile"}),
        ("productive", 2, {"function": "rollout", "op": "aten::linear"}),
        ("stalls", 2, {"function": "save_images"}),
        ("stalls", 2, {"function": "load_checkpoint"}),
    ],
)
def test_an_interruption_goes_to_its_part(part, seconds, how):
    cluster = Cluster()
    run = cluster.run(ranks=3 if "rank" in how else 1)
    run.steps(12).spend(part, seconds, **how).steps(12).spend(part, seconds, **how).steps(3).end()
    assert assert_true_to(cluster).checkpoints == 2 * (part == "checkpoints")


def test_steps_of_many_lengths_with_a_frozen_teacher_lose_nothing():
    cluster, dice = Cluster(), random.Random(1)
    run = cluster.run().steps(6, op="aten::linear")
    for _ in range(80):
        run.spend("productive", dice.uniform(0.01, 0.2), op="aten::linear").steps(1)
    run.end()
    assert parts_of(goodput_of(cluster.memory)).keys() == {"startup", "productive"}


def test_a_rollout_before_the_first_step_is_not_taken_for_a_part_of_each():
    cluster = Cluster()
    run = cluster.run().spend("startup", 1, "rollout", op="aten::linear").steps(8)
    run.spend("productive", 1, "rollout", op="aten::linear").steps(2).end()
    assert_true_to(cluster)


def test_compiling_is_taken_out_of_start_up():
    cluster = Cluster()
    cluster.run().spend("compilation", 9, span_name="torch.compile").steps(10).end()
    assert_true_to(cluster)


def test_with_no_checkpoint_all_steps_are_done_twice_through_several_restarts():
    cluster = Cluster()
    cluster.run().steps(15, TWICE).crash()
    cluster.wait(2)
    cluster.run().crash("out_of_memory")  # before its first step
    cluster.wait(5000)
    cluster.run().steps(8, TWICE).crash("killed")
    cluster.wait(1)
    cluster.run().steps(30).end()
    found = assert_true_to(cluster)
    assert (found.repeated_steps, found.restarts, found.jobs[0].runs) == (23, 3, [1, 2, 3, 4])
    assert "No checkpoint was seen in run 1" in found.assumption
    assert found.best_checkpoint_interval_steps is None


def test_a_crash_with_no_restart_repeats_nothing():
    cluster = Cluster()
    cluster.run().steps(10).spend("checkpoints", 1, saves=True).steps(7).crash()
    found = assert_true_to(cluster)
    assert not found.repeated_steps and "not restarted, so its last 7 steps" in found.assumption
    assert found.best_checkpoint_interval_steps


@pytest.mark.parametrize(("cause", "part"), [("killed", TWICE), ("preempted", "productive")])
def test_a_checkpoint_that_the_crash_cuts_short_holds_nothing(cause, part):
    cluster = Cluster()
    run = cluster.run().steps(10).spend("checkpoints", 2, "save").steps(10, part)
    run.spend("checkpoints", 1, "save").crash(cause)
    cluster.wait(1)
    cluster.run().steps(10).end()
    assert assert_true_to(cluster).repeated_steps == 10 * (part == TWICE)


@pytest.mark.parametrize(
    ("crashes", "gap_s", "first", "second", "is_restart"),
    [
        (True, 9000, {}, {"command": "python other.py"}, True),
        (False, 1, {}, {}, False),
        (False, 1, {"agent": "serve"}, {"agent": "serve"}, False),
        (True, 1, {}, {"job": "other"}, False),
        (True, 1, {"job": "h-29500"}, {"job": "h-29500", "command": "python train.py -r"}, True),
        (True, 1, {"job": "h-29500"}, {"job": "h-29500", "command": "python other.py"}, False),
        (True, 9000, {"job": "h-29500"}, {"job": "h-29500"}, False),
        (True, 1, {"job": "python-0a1b2c"}, {"job": "python-3d4e5f"}, True),
        (True, 1, {"job": "slurm-7"}, {"job": "slurm-8", "command": "python train.py -s 2"}, False),
    ],
)
def test_which_run_is_a_restart(crashes, gap_s, first, second, is_restart):
    cluster = Cluster()
    run = cluster.run(**first).steps(6, TWICE if is_restart else "productive")
    run.crash() if crashes else run.end()
    cluster.wait(gap_s)
    cluster.truth["downtime"] *= is_restart
    cluster.run(**second).steps(6).end()
    assert len(assert_true_to(cluster).jobs) == 2 - is_restart


def test_what_torchrun_launches_again_is_a_restart_with_no_crash_on_record():
    cluster = Cluster()
    launcher = Process(1, "node", helper=True, started_ns=START, command="python bin/torchrun a.py")
    cluster.add(Batch(launcher, NO_ROWS, START))
    cluster.run().steps(6, TWICE).end()
    cluster.wait(1)
    cluster.run().steps(6).end()
    cluster.add(Batch(launcher, NO_ROWS, cluster.now + 1, final=True))
    for recorded in cluster.memory.processes():
        recorded.process.trace_ids = {}  # as a live agent has them
    assert assert_true_to(cluster).restarts == 1


def test_a_hang_lasts_until_it_ends_or_its_process_does():
    cluster = Cluster()
    run = cluster.run().steps(10, TWICE)
    since_ns = cluster.now
    run.spend("hangs", 20).tell("hang", since_ns).tell("hang_ended", since_ns).steps(10, TWICE)
    since_ns = cluster.now
    run.spend("hangs", 10).tell("hang", since_ns).spend("hangs", 15).end()
    cluster.wait(4)
    cluster.run().steps(10).tell("hang", cause="span").steps(10).end()
    assert_true_to(cluster)


def test_time_with_no_data_is_unknown():
    cluster = Cluster()
    run = cluster.run().steps(10)
    since_ns = cluster.now
    run.steps(20, "unknown").lose(Loss("collector", "backlog_full", 5, since_ns, cluster.now))
    run.lose(Loss("trace_file", "deleted", 5, START, since_ns)).steps(10).end()
    assert_true_to(cluster)


def test_a_server_has_no_goodput(tmp_path):
    Cluster(tmp_path).run().steps(20, trains=False).end()
    assert kinestream.report(tmp_path)["goodput"] is None


def test_selections_add_up_to_the_whole(tmp_path):
    cluster = crashed_and_resumed(tmp_path)
    edges = [START, *(START + round(at * SECOND) for at in (5.7, 10.05, 24.3)), cluster.now]
    parts, steps = Counter(), Counter()
    for start_ns, end_ns in itertools.pairwise(edges):
        found = kinestream.report(tmp_path, start=start_ns, end=end_ns)["goodput"]
        assert found["wall_ns"] == end_ns - start_ns
        parts.update(parts_of(found))
        steps.update({name: found[name] for name in ("productive_steps", TWICE)})
    assert parts == pytest.approx(cluster.truth, abs=MS)
    assert steps == {"productive_steps": 90, TWICE: 20}
    assert kinestream.report(tmp_path, run="1")["goodput"][TWICE] == 20


def test_a_store_of_an_earlier_release_has_an_estimate(tmp_path):
    cluster = Cluster(tmp_path)
    run = cluster.run(agent="one").steps(20).spend("checkpoints", 2, "save_checkpoint")
    run.steps(9, TWICE).spend("stalls", 1, "log").steps(3, TWICE).end()
    cluster.wait(2)
    cluster.run(agent="one").steps(10).end()
    shutil.rmtree(tmp_path / "store/interruptions")
    found = assert_true_to(cluster, StoreRecording(Store([tmp_path / "store"], print)))
    assert found.repeated_steps == 12 and "estimated" in found.assumption


def test_a_long_job_is_read_from_its_minutes(monkeypatch):
    """Two hours of steps that take a second, with a checkpoint of 30 s after every 500."""
    monkeypatch.setattr(progress, "_MOST_STEPS", 100)
    memory, now, read = MemoryRecording(), START, []
    for pid, count in ((1, 7300), (2, 200)):
        process = Process(pid, "node", started_ns=now, job="llm")
        for first in range(0, count, 20):
            digest = Digest(now, now)
            for number in range(first, first + 20):
                saving_ns = 30 * SECOND * (number > 0 and not number % 500)
                saved = Interruption("checkpoints", now, now + saving_ns, saving_ns)
                digest.interruptions += [saved] * bool(saving_ns)
                began_ns, now = now, now + saving_ns + SECOND
                digest.steps.append(Step(number, began_ns, now, {}, False))
            digest.end_ns = now
            memory.add(Batch(process, NO_ROWS, now, digest=digest), None)
        memory.processes()[-1].is_being_recorded = False  # its host has died
    real = memory.steps
    monkeypatch.setattr(memory, "steps", lambda own: read.append(real(own)) or read[-1])
    found = goodput_of(memory)
    assert parts_of(found) == {
        "productive": 7200 * SECOND,
        TWICE: 300 * SECOND,
        "checkpoints": 14 * 30 * SECOND,
    }
    assert (found.productive_steps, found.repeated_steps) == (7200, 300)
    assert sum(len(steps) for own in read for steps in own.values()) < 1000


@pytest.mark.parametrize("seed", range(8))
def test_any_job_adds_up(seed):
    dice, cluster, count = random.Random(seed), Cluster(), 0
    ways = [{"function": "evaluate"}, {"saves": True}, {"span_name": "torch.compile"}, {}]
    for _ in range(dice.randint(1, 3)):
        cluster.wait(dice.random() * 50 * bool(count))
        run = cluster.run(ranks=dice.randint(1, 2))
        for _ in range(dice.randint(1, 4)):
            count += (steps := dice.randint(2, 9))
            since_ns = run.steps(steps) and cluster.now
            run.spend("", dice.random() * 4, rank=dice.choice([None, 0, 1]), **dice.choice(ways))
            if dice.random() < 0.3:
                run.tell("hang", since_ns).tell(dice.choice(["hang_ended", "other"]), since_ns)
        run.crash()
    found = goodput_of(cluster.memory)
    assert sum(parts_of(found).values()) == cluster.now - START
    assert found.productive_steps + found.repeated_steps == count
    from_ns, to_ns = sorted(dice.randrange(START, cluster.now) for _ in range(2))
    periods = {own: own.within((from_ns, to_ns)) for own in cluster.memory.processes()}
    if part := goodput_of(cluster.memory, periods):
        whole = parts_of(found)
        assert all(time_ns <= whole[name] + MS for name, time_ns in parts_of(part).items())


def test_joining_keeps_the_sums_and_the_last_end():
    many = [Interruption(cause, at, at + 3, 3) for at in range(0, 900, 9) for cause in "ab"]
    few = joined(many, 10)
    assert len(few) == 10
    for cause in "ab":
        own = [row for row in few if row.cause == cause]
        assert (sum(row.time_ns for row in own), sum(row.visits for row in own)) == (300, 100)
        assert own[-1].end_ns == 894


def test_names_say_their_purpose():
    expected = {
        "checkpoints": "save _save_checkpoint saveModel write_ckpt save_best_model take_snapshot",
        "evaluation": "evaluate run_eval validate validation_step test estimate_loss",
        "": "train_and_evaluate save_plot load_checkpoint validate_config retrieval latest"
        " checkpointed_forward activation_checkpoint",
    }
    for purpose, names in expected.items():
        assert {name: purpose_of_name[name] for name in names.split()} == dict.fromkeys(
            names.split(), purpose
        )
    library = "/job/train.py(3): main\n/lib/python3.11/site-packages/torch/"
    assert not purpose_of_stack[library + "utils/checkpoint.py(5): checkpoint"][0]
    assert purpose_of_stack[library + "serialization.py(5): _save"][0] == "checkpoints"
