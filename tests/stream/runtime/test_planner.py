"""The first minute, on a fake clock, through the real linker and analysis."""

import gc

import numpy as np
import pytest
from kinestream.stream.config.options import resolve, resolve_keywords
from kinestream.stream.config.settings import SAMPLED_BIT
from kinestream.stream.model.batch import Shipment
from kinestream.stream.model.process import COLLECTOR, Process
from kinestream.stream.model.rows import Rows
from kinestream.stream.model.sampling import stretch_rows
from kinestream.stream.runtime.control import Control
from kinestream.stream.runtime.observers import Observers
from kinestream.stream.runtime.process_stream import ProcessStream

from tests.activities import MS, SECOND, annotation, span

COMPILING = "Dynamo.compile_inner (dynamo_timed)"


class Agent:
    def __init__(self, **flags):
        self.config, self.now, self.messages = resolve(flags), 1000 * SECOND, []
        self.control = Control(self.config.collection)
        self.observers = Observers(lambda event: self.messages.append(event.data.get("text")))

    def run(self, seconds, *processes):
        for _ in range(seconds):
            self.now += SECOND
            for process in processes:
                process.ship()

    def said(self):
        self.observers.close()
        return list(filter(None, self.messages))


class Collector:
    """It `does` one of: steps, ops, few ops, compiles, generates, nothing."""

    def __init__(self, agent, does, was_sampled=False, **process):
        self.agent, self.does, self.was_sampled, self.stream = agent, does, was_sampled, None
        self.sent = []
        self.process = Process(1, started_ns=agent.now, origin=COLLECTOR, **process)

    @property
    def is_sampled(self):
        return bool(self.agent.control.collection_for(self.process).mask & SAMPLED_BIT)

    @property
    def chance(self):
        return self.agent.control.plan_for(self.process).probability

    def ship(self):
        agent, rows, sent = self.agent, [], self.sent
        start, end = agent.now - SECOND, agent.now
        observed_ns = round(self.chance * SECOND)
        if self.is_sampled or self.was_sampled:
            edges = np.array([start, start + observed_ns, end])
            chances = np.array([self.chance, 0])[: 1 + (observed_ns < SECOND)]
            count = len(chances)
            rows.append(stretch_rows(1, edges[:count], edges[1:][:count], chances, chances < 0))
            self.was_sampled = False
        if self.does != "nothing" and not agent.control.paused:
            is_dense = self.does in ("steps", "ops", "generates")
            starts = np.arange(start, start + observed_ns, MS // 4 if is_dense else SECOND)
            rows.append(span("aten::add", starts, starts + 1000))
            ends = np.arange(start + 100 * MS, end + 1, 100 * MS)
            if self.does == "steps":
                rows.append(annotation("Optimizer.step#SGD.step", ends - MS, ends))
            elif self.does in ("compiles", "generates"):
                name = COMPILING if self.does == "compiles" else "generate"
                rows.append(annotation(name, start, end))
        # An op is made to cost so much that 4,000 of them are about a fifth of a second.
        times = {"clock_ns": end, "steady_ns": end, "timed_ops": (1000, 8 * MS)}
        shipment = Shipment(self.process, Rows.concat(rows), **times)
        shared = agent.config, agent.control, agent.observers, lambda batch, _: sent.append(batch)
        self.stream = self.stream or ProcessStream(shipment, *shared, nursery=None)
        self.stream.feed(shipment, is_behind=False)
        return sent.pop()


def test_ranks_are_exact_for_a_minute_and_then_hold_to_1_percent_with_one_notice():
    agent = Agent()
    ranks = [Collector(agent, "steps", rank=rank, job="j") for rank in range(2)]
    agent.run(60, *ranks)
    assert not any(rank.is_sampled or rank.chance < 1 for rank in ranks)
    serial = agent.control.serial
    agent.run(1, *ranks)
    assert all(rank.is_sampled for rank in ranks) and agent.control.serial > serial
    agent.run(60, *ranks)
    # The same as under `--budget 1` from that moment, so none of the minute is paid back.
    explicit = Agent(budget="1")
    twin = Collector(explicit, "steps")
    assert twin.is_sampled
    explicit.run(60, twin)
    assert ranks[0].chance == pytest.approx(twin.chance, rel=0.1) and 0.01 < twin.chance < 0.1
    (notice,) = agent.said()
    assert "job j" in notice and "1%" in notice and "`--budget none`" in notice
    assert not explicit.said()


def test_with_no_budget_nothing_is_ever_sampled():
    agent = Agent(budget="none")
    agent.run(70, job := Collector(agent, "steps"))
    assert not job.is_sampled and job.chance == 1 and not agent.said()


@pytest.mark.parametrize(
    ("startup", "then"),
    [
        ([("nothing", 100)], "steps"),  # imports
        ([("ops", 2), ("nothing", 100)], "steps"),  # builds its model, and loads its data
        ([("ops", 2), ("compiles", 100)], "steps"),
        ([("few ops", 50), ("nothing", 50)], "generates"),
        ([("nothing", 100)], "ops"),
    ],
)
def test_the_minute_begins_after_start_up_however_long_that_is(startup, then):
    agent = Agent()
    job = Collector(agent, "nothing")
    for job.does, seconds in [*startup, (then, 59)]:
        agent.run(seconds, job)
    assert not job.is_sampled
    agent.run(4, job)
    assert job.chance < 0.1


def test_start_up_that_is_dense_for_over_a_minute_is_sampled_and_the_steps_still_get_theirs():
    agent = Agent()
    agent.run(70, job := Collector(agent, "ops"))
    assert job.chance < 0.1
    job.does = "steps"
    for _ in range(59):
        agent.run(1, job)
        assert job.chance == 1
    agent.run(4, job)
    assert job.chance < 0.1 and len(agent.said()) == 1


def test_job_with_no_steps_that_turns_dense_after_its_minute_gets_no_second_one():
    agent = Agent()
    job = Collector(agent, "nothing")
    for job.does, seconds in [("ops", 2), ("nothing", 70), ("ops", 3)]:
        agent.run(seconds, job)
    assert job.chance < 0.2


def test_a_pause_does_not_use_the_minute_up():
    agent = Agent()
    agent.run(30, job := Collector(agent, "steps"))
    agent.control.set_paused(True)
    agent.run(100, job)
    agent.control.set_paused(False)
    agent.run(28, job)
    assert not job.is_sampled
    agent.run(4, job)
    assert job.is_sampled


def test_workers_that_come_and_go_share_a_minute_and_the_next_run_has_its_own():
    agent, sampled = Agent(), []
    parent = Collector(agent, "nothing", helper=True)
    for _ in range(4):
        agent.run(25, parent, worker := Collector(agent, "ops"))
        sampled.append(worker.is_sampled)
    assert sampled == [False, False, True, True] and not parent.is_sampled
    agent.run(5, parent, other_job := Collector(agent, "ops", job="another"))
    del parent, worker
    gc.collect()
    agent.run(5, next_run := Collector(agent, "ops"))
    assert not other_job.is_sampled and not next_run.is_sampled


def test_helpers_stay_exact_for_as_long_as_their_rank():
    agent = Agent()
    rank, loader = Collector(agent, "few ops"), Collector(agent, "ops", helper=True)
    agent.run(30, rank, loader)
    rank.does = "steps"
    agent.run(58, rank, loader)
    assert not loader.is_sampled
    agent.run(4, rank, loader)
    assert loader.is_sampled and rank.is_sampled and len(agent.said()) == 1


def test_process_that_an_earlier_agent_sampled_gets_no_second_minute_or_notice():
    agent = Agent()
    agent.run(3, job := Collector(agent, "steps", was_sampled=True))
    assert job.is_sampled and job.chance < 0.1 and not agent.said()


def test_steps_in_a_capture_of_shapes_or_with_no_ops_are_not_taken_for_usual_ones():
    agent = Agent(budget="none")
    agent.run(2, job := Collector(agent, "steps"))

    def coverages():
        agent.run(1, job)
        agent.now += SECOND
        return {step.op_coverage for step in job.ship().digest.steps}

    with agent.control.request("a", resolve({"record_shapes": "1"}).collection):
        assert coverages() == {None}
    with agent.control.request("b", resolve({"activities": "user_annotation"}).collection):
        assert 0 in coverages()
    agent.run(1, job)
    assert coverages() == {1}


@pytest.mark.parametrize("word", ["none", "NONE"])
def test_none_is_read_from_a_flag_the_environment_a_file_and_a_keyword(monkeypatch, tmp_path, word):
    (tmp_path / "a.conf").write_text(f"BUDGET={word}")
    found = [resolve({"budget": word}), resolve({"config": str(tmp_path / "a.conf")})]
    found += [resolve_keywords({"budget": word}), resolve_keywords({"budget": None})]
    assert resolve_keywords({}).collection.has_first_minute
    monkeypatch.setenv("KINESTREAM_BUDGET", word)
    assert [config.budget for config in (*found, resolve({}))] == [None] * 5
    monkeypatch.setenv("KINESTREAM_BUDGET", "1")
    assert resolve_keywords({"budget": None}).first_mask & SAMPLED_BIT
