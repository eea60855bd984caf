"""Real workers give what the agent's own stages give, and cost only a declared gap if they die."""

import contextlib
import os
import random
import signal
from collections import Counter, defaultdict

import pytest
import trio
import trio.testing
from kinestream.stream.config.settings import Config
from kinestream.stream.model.losses import ANALYSIS_FAILED
from kinestream.stream.model.rows import COLUMNS
from kinestream.stream.model.tally import COUNT, column_of
from kinestream.stream.runtime.control import Control
from kinestream.stream.runtime.observers import Observers
from kinestream.stream.runtime.process_stream import WORKER_DIED, ProcessStream
from kinestream.stream.runtime.usage import usable_cores
from kinestream.stream.runtime.workers import worker as worker_module
from kinestream.stream.runtime.workers.balance import (
    BUSY_PERIODS,
    CALM_PERIODS,
    FULL_PERIODS,
    HOME,
    Balance,
)
from kinestream.stream.runtime.workers.worker import Worker
from kinestream.tools.agent.wiring import WORKER_COMMAND

from tests.random_jobs import Plan, shipments_of
from tests.support import workers_of


@contextlib.asynccontextmanager
async def started(count):
    async with trio.open_nursery() as nursery:
        workers = [Worker() for _ in range(count)]
        for worker in workers:
            nursery.start_soon(worker.run, WORKER_COMMAND)
        for worker in workers:
            await worker.started.wait()
        yield workers
        nursery.cancel_scope.cancel()


async def batches_of(plan, seed, before_each=lambda stream, number: None):
    """By rank. `before_each` is called before each shipment."""
    said, batches, streams = [], defaultdict(list), {}
    observers = Observers(lambda event: said.append(event.data.get("text")))
    config, control = Config(), Control(Config().collection)

    def deliver(batch, _):
        assert batch.process in streams
        batches[batch.process.rank].append(batch)

    async with trio.open_nursery() as nursery:
        for number, (shipment, is_paused) in enumerate(shipments_of(plan, seed)):
            process, control.paused = shipment.process, is_paused
            if process not in streams:
                streams[process] = ProcessStream(
                    shipment, config, control, observers, deliver, nursery
                )
            before_each(streams[process], number)
            await control.wait_for_room(process)
            streams[process].feed(shipment, is_behind=False)
    observers.close()
    assert not any(said), said
    return batches


def as_text(batch):
    """All that a sink can see of it."""
    tables = batch.digest.tables if batch.digest else {}
    return {
        "rows": repr(list(batch.rows.tuples(*COLUMNS))),
        "open": repr(list(batch.open_spans.tuples(*COLUMNS))),
        "tables": {
            key: dict(zip(own.names, own.values.tolist(), strict=True))
            for key, own in tables.items()
        },
        "digest": batch.digest and repr(vars(batch.digest) | {"tables": None}),
        "rest": (batch.clock_ns, batch.losses, batch.final, batch.stack_lag_ns),
        "lanes": batch.snapshot.thread_names,
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("ENGINE_SEEDS", 6))))
def test_a_process_that_moves_at_random_gives_the_same_batches(seed):
    dice, moves = random.Random(seed), Counter()
    plan = Plan.random(dice)

    async def main():
        async with started(2) as workers:

            def move(stream, _):
                moves[stream.worker is not None] += 1
                if dice.random() < 0.2:
                    stream.move_to(dice.choice([None, *workers]))

            return await batches_of(plan, seed), await batches_of(plan, seed, move)

    expected, found = trio.run(main)
    assert min(moves[True], moves[False]) > 5
    for rank, batches in expected.items():
        for own, other in zip(found[rank], batches, strict=True):
            assert as_text(own) == as_text(other)
        assert found[rank][-1].process.thread_names == batches[-1].process.thread_names
    assert not workers_of(os.getpid())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_worker_that_dies_or_hangs_costs_only_its_process_a_counted_gap(number, monkeypatch):
    plan = Plan(ranks=2, steps=60)

    async def main():
        async with started(1) as (worker,):

            def trouble(stream, at):
                if at < 2 and stream.latest.process.rank == 1:
                    stream.move_to(worker)
                if at == 61:
                    monkeypatch.setattr(worker_module, "STALL_SECONDS", 1)
                    os.kill(*workers_of(os.getpid()), number)

            return await batches_of(plan, 1), await batches_of(plan, 1, trouble), worker.end

    healthy, found, end = trio.run(main)
    assert ("signal 9" if number == signal.SIGKILL else "no answer") in end
    assert list(map(as_text, found[0])) == list(map(as_text, healthy[0]))
    lost = {(loss.stage, loss.reason): loss for batch in found[1] for loss in batch.losses}
    gap, unanalysed = lost.pop(WORKER_DIED), lost.pop(ANALYSIS_FAILED, None)
    assert not lost and 0 < gap.end_ns - gap.start_ns < 2 * 10**9 and found[1][-1].final

    def shipped(batches):
        """Without the spans that the agent derives."""
        derived = ("gpu_user_annotation", "ProfilerStep")
        labels = (f"{own.category} {own.name}" for batch in batches for own in batch)
        return sum(not any(word in label for word in derived) for label in labels)

    assert shipped(found[1]) + gap.count == shipped(healthy[1]) and gap.count
    digests = [batch.digest for batch in found[1] if batch.digest]
    summed = sum(sum(column_of(own.tables, "activities", COUNT).values()) for own in digests)
    assert summed + (unanalysed.count if unanalysed else 0) == sum(map(len, found[1]))
    assert not any(digest.incidents for digest in digests)
    assert sum(len(digest.steps) for digest in digests) > 45


def ranks(count, load, place=HOME):
    return {(place, rank): (place, load) for rank in range(count)}


def lasting(*loads):
    """The first moves that these loads bring about."""
    balance = Balance()
    return next(filter(None, (balance.moves(*loads) for _ in range(BUSY_PERIODS))), {})


@pytest.mark.parametrize(
    ("agents_load", "processes", "most"),
    [
        (0.2, ranks(1, 0.1), 99),
        (0.6, ranks(8, 0.04), 99),
        (1.5, ranks(8, 0.01), 99),  # it writes a capture
        (1.0, ranks(8, 0.1), 0),  # it has one core
        (1.0, ranks(500, 0.001), 99),
    ],
)
def test_no_worker_is_started_that_would_not_help(agents_load, processes, most):
    assert not lasting(agents_load, processes, most)


def test_a_busy_agent_starts_as_many_workers_as_it_needs_and_may():
    assert Counter(lasting(1.0, ranks(8, 0.08), 99).values()) == {1: 6, 2: 1}
    assert Counter(lasting(1.0, ranks(8, 0.08), 1).values()) == {1: 6}
    assert lasting(1.0, ranks(1, 0.6), 1) == {(HOME, 0): 1}


@pytest.mark.parametrize(("load", "periods"), [(0.9, BUSY_PERIODS), (1.0, FULL_PERIODS)])
def test_an_agent_gets_help_only_if_it_stays_busy(load, periods):
    balance, node = Balance(), ranks(8, 0.05)
    for _ in range(2):
        assert not any(balance.moves(load, node, 9) for _ in range(periods - 1))
        assert not balance.moves(0.7, node, 9)
    assert [bool(balance.moves(load, node, 9)) for _ in range(periods)][-2:] == [False, True]


def test_a_full_agent_gets_help_at_once_if_a_collector_is_about_to_drop():
    assert Balance().moves(1.0, ranks(1, 0.5), 9, is_crowded=True) == {(HOME, 0): 1}
    assert not Balance().moves(0.5, ranks(1, 0.3), 9, is_crowded=True)


def test_a_busy_worker_gives_work_to_a_new_one_or_else_back():
    assert Counter(lasting(0.3, ranks(4, 0.25, 1), 99).values()) == {2: 2}
    assert Counter(lasting(0.3, ranks(4, 0.25, 1), 1).values()) == {HOME: 1}
    assert not lasting(0.9, ranks(4, 0.25, 1), 1)
    assert not lasting(0.1, ranks(1, 1.0, 1), 99)


def test_work_comes_home_only_after_a_long_calm():
    balance, light = Balance(), ranks(2, 0.05, 1)
    for _ in range(2):
        assert not any(balance.moves(0.1, light, 9) for _ in range(CALM_PERIODS - 1))
        assert not balance.moves(0.7, light, 9)
    assert not any(balance.moves(0.1, light, 9) for _ in range(CALM_PERIODS - 1))
    assert balance.moves(0.1, light, 9) == dict.fromkeys(light, HOME)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 96),
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"a/b/cpu.max": "max 100000\n", "a/cpu.max": "400000 100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 96),
    ],
)
def test_a_cpu_limit_counts_as_fewer_cores(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": "1:cpu:/a\n0::/a/b\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores
