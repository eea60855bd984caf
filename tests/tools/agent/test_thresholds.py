"""What an agent raises and what it lets pass, on a fake clock. Each rule has its healthy twin."""

import itertools

import numpy as np
import pytest
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.stacks import (
    THREAD_LANES,
    Sample,
    StackProgress,
    ThreadState,
    stack_rows,
)

from tests.activities import MS, SECOND, annotation, kernel, span
from tests.made_up_agent import START, MadeUpAgent

QUEUE = "/app/server.py(36): work\n/usr/lib/python3.12/queue.py(171): get"
DATABASE = "/app/server.py(17): query_database"


def step_mark(at_ns, number, call_ns=0):
    metadata = b'"step":%d' % number + (b',"call_ns":%d' % call_ns if call_ns else b"")
    return span("kinestream.step", at_ns, at_ns, Kind.INSTANT, metadata=metadata)


def types_of(agent):
    return [incident["type"] for incident in agent.incidents]


@pytest.mark.parametrize(("silent_s", "expected"), [(55, []), (65, ["hang", "hang_ended"])])
def test_a_process_with_no_heartbeat_hangs_at_the_limit(silent_s, expected):
    async def job():
        await agent.ship(START + SECOND)
        await agent.ship(agent.now + silent_s * SECOND)
        await agent.ship(agent.now + SECOND)

    agent = MadeUpAgent(hang_seconds=60)
    assert types_of(agent.run(job)) == expected
    assert not expected or agent.incidents[0]["details"]["cause"] == "silent"


@pytest.mark.parametrize(("make", "expected"), [(annotation, []), (span, ["hang"])])
def test_a_wait_after_steady_steps_is_a_hang_in_an_op_and_not_in_an_idle_server(make, expected):
    async def job():
        for number in range(30):
            began, ended = agent.now, agent.now + 10 * MS
            work = span("aten::mm", began, began + MS), kernel("gemm", began, ended)
            await agent.ship(ended, *work, step_mark(ended, number))
        for at in range(ended + SECOND, ended + 100 * SECOND, SECOND):
            stacks = StackProgress(at, thread=ThreadState.AWAITS_INPUT)
            await agent.ship(at, open_spans=[make("wait for a request", ended, at)], stacks=stacks)

    agent = MadeUpAgent()
    assert types_of(agent.run(job)) == expected


@pytest.mark.parametrize(
    ("name", "stack", "seconds", "expected"),
    [
        ("inbox", QUEUE, 100, []),
        ("accept", DATABASE, 100, []),
        ("inbox", DATABASE, 30, ["slow_span"]),
        ("request", DATABASE, 100, ["hang", "hang_ended"]),
    ],
    ids=["on a queue", "named a wait", "slow", "stuck"],
)
def test_a_long_span_is_a_lull_if_its_stack_or_its_name_waits_for_work(
    name, stack, seconds, expected
):
    async def stand_until(at, *rows, **more):
        seen = stack_rows(1, [Sample(THREAD_LANES + 1, agent.now, at, stack, 20)])
        await agent.ship(at, seen, *rows, stacks=StackProgress(at), **more)

    async def job():
        for number, length in enumerate([30 * MS] * 20 + [seconds * SECOND] + [30 * MS] * 20, 1):
            began, ended = agent.now, agent.now + length
            for at in range(began + SECOND, ended, SECOND):
                await stand_until(at, open_spans=[annotation(name, began, at, id=number)])
            await stand_until(ended, annotation(name, began, ended, id=number))

    agent = MadeUpAgent()
    assert types_of(agent.run(job)) == expected


@pytest.mark.parametrize(("call_ns", "expected"), [(MS, []), (0, ["hang", "hang_ended"])])
def test_a_lull_between_the_calls_of_a_marked_function_is_in_no_step(call_ns, expected):
    """Its twin's steps follow each other, so the same wait is inside one."""

    async def job():
        for number in range(30):
            for _ in range(100 if number == 20 else 0):
                at = agent.now + SECOND
                await agent.ship(at, stacks=StackProgress(at, thread=ThreadState.BLOCKED))
            at = agent.now + 100 * MS
            await agent.ship(at, step_mark(at, number, call_ns), stacks=StackProgress(at))

    agent = MadeUpAgent()
    assert sorted(types_of(agent.run(job))) == expected


@pytest.mark.parametrize(
    ("state", "function"),
    [(ThreadState.IN_IO, "dump"), (ThreadState.BLOCKED, "save_checkpoint")],
)
def test_a_pause_that_is_no_hang_is_still_a_slow_step(state, function):
    async def pass_time(length, name):
        at, stack = agent.now + length, f"/app/train.py(7): {name}"
        seen = stack_rows(1, [Sample(THREAD_LANES + 1, agent.now, at, stack, 20)])
        await agent.ship(at, seen, stacks=StackProgress(at, thread=state))

    async def job():
        for number in range(50):
            for _ in range(90 if number == 40 else 0):
                await pass_time(SECOND, function)
            await pass_time(10 * MS, "forward")
            await agent.ship(
                agent.now, step_mark(agent.now, number), stacks=StackProgress(agent.now)
            )

    (slow,) = (agent := MadeUpAgent()).run(job).incidents
    assert (slow["type"], slow["details"]["step"]) == ("slow_step", 40)
    assert slow["details"]["line"]["function"] == function


@pytest.mark.parametrize(("script", "steps"), [("as" * 3, 3), ("m" + "aam" * 3, 4)])
def test_steps_are_numbered_and_adjoin_with_two_optimizers_and_with_marks_over_one(script, steps):
    """`a` and `s` are the steps of two optimizers, and `m` is `kinestream.step()`."""

    async def job():
        numbers = itertools.count()
        for sign in script:
            at = agent.now + 10 * MS
            if sign == "m":
                await agent.ship(at, step_mark(at, next(numbers)))
            else:
                await agent.ship(at, annotation(f"Optimizer.step#{sign}.step", at - MS, at))

    agent = MadeUpAgent()
    activities = (activity for batch in agent.run(job).batches for activity in batch)
    found = [activity for activity in activities if activity.name.startswith("ProfilerStep")]
    assert [step.name for step in found] == [f"ProfilerStep#{number}" for number in range(steps)]
    assert [step.start_ns for step in found[1:]] == [step.end_ns for step in found[:-1]]


async def ship_ops(agent, seconds, ops_a_second):
    """Each costs the job some tens of microseconds."""
    for _ in range(2 * seconds):
        starts = np.arange(agent.now, agent.now + SECOND // 2, SECOND // ops_a_second)
        ops = span("aten::add", starts, starts + 1000)
        await agent.ship(agent.now + SECOND // 2, ops, timed_ops=(1000, 8 * MS))


@pytest.mark.parametrize(
    ("seconds", "ops_a_second", "notices"), [(20, 4000, 1), (20, 100, 0), (2, 4000, 0)]
)
def test_with_no_budget_a_cost_is_mentioned_once_if_it_is_high_and_lasts(
    seconds, ops_a_second, notices
):
    agent = MadeUpAgent(budget=None)
    agent.run(lambda: ship_ops(agent, seconds, ops_a_second))
    assert ["`--budget 1`" in text for text in agent.messages()] == [True] * notices


def test_job_with_no_steps_is_observed_whole_until_that_has_cost_enough_and_then_in_slices():
    async def job():
        await ship_ops(agent, 2, 1000)
        assert agent.control.plan_for(agent.process).probability == 1
        await ship_ops(agent, 20, 1000)
        plan = agent.control.plan_for(agent.process)
        assert plan.probability < 0.3 and not plan.by_step

    agent = MadeUpAgent(budget=0.3, is_budget_named=True)
    agent.run(job)
