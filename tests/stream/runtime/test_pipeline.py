"""The fan-out, on a fake clock."""

import queue

import pytest
import trio
import trio.testing
from kinestream.stream.config.settings import Config
from kinestream.stream.model.batch import Shipment
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import Rows
from kinestream.stream.runtime.control import Control
from kinestream.stream.runtime.fanout import QUEUE_ROWS
from kinestream.stream.runtime.observers import Observers
from kinestream.stream.runtime.pipeline import Pipeline
from kinestream.stream.runtime.status import Status
from kinestream.stream.runtime.supervisor import NamedSink

BATCH_ROWS, BATCHES = QUEUE_ROWS // 4, 12
TOTAL = BATCH_ROWS * BATCHES


def stream(sinks, live=True, rows=None, restarts=False):
    """Returns each sink's outlet, the ledger, and what was said."""
    said, process = [], Process(1, "host")
    observers = Observers(lambda event: said.append(event.data.get("text", "")))
    status, control = Status(live), Control(Config().collection)
    rows = rows or Rows.of(kind=Kind.CPU_OP, start_ns=range(BATCH_ROWS))

    async def main():
        send, receive = trio.open_memory_channel(0)
        async with trio.open_nursery() as nursery, send:
            named = [NamedSink(*one, restarts=restarts) for one in sinks.items()]
            nursery.start_soon(Pipeline(Config(), control, status, observers, named).run, receive)
            for _ in range(BATCHES):
                await send.send(Shipment(process, rows))
                await trio.sleep(0.1)

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    observers.close()
    for outlet in status.outlets:
        assert outlet.produced == outlet.delivered + outlet.dropped == len(rows) * BATCHES
    assert sum(status.ledger.counts().values()) == sum(outlet.dropped for outlet in status.outlets)
    return dict(zip(sinks, status.outlets, strict=True)), status.ledger.counts(), "\n".join(said)


async def quick(batches):
    async for _ in batches:
        pass


def slow(seen):
    async def sink(batches):
        async for batch in batches:
            seen.append(batch)
            await trio.sleep(0.55)

    return sink


async def hung(*_):
    await trio.sleep_forever()


async def broken(batches):
    async with batches:
        await batches.receive()
        raise RuntimeError("oops")


def test_slow_sink_alone_drops_and_is_told_of_its_gap():
    seen = []
    outlets, ledger, _ = stream({"quick": quick, "slow": slow(seen)})
    assert outlets["quick"].delivered == TOTAL
    assert ledger == {("sink:slow", "queue_full"): TOTAL - sum(map(len, seen))}
    assert sum(loss.count for batch in seen for loss in batch.losses) == outlets["slow"].dropped > 0
    assert seen[-1].final


def test_source_that_can_wait_is_slowed_and_nothing_drops():
    assert stream({"slow": slow([])}, live=False)[1] == {}


@pytest.mark.parametrize("live", [True, False])
def test_sinks_that_raise_or_hang_are_isolated_and_reported(live):
    outlets, ledger, said = stream({"broken": broken, "hung": hung, "quick": quick}, live)
    assert (outlets["quick"].delivered, outlets["hung"].delivered) == (TOTAL, 0)
    assert ledger["sink:broken", "sink_failed"] == TOTAL - BATCH_ROWS
    assert "sink broken failed, and the others go on: RuntimeError: oops" in said
    assert "sink hung hangs" in said


def test_sink_cannot_change_what_the_others_get():
    async def vandal(batches):
        (await batches.receive())["start_ns"][:] = 0

    assert "read-only" in stream({"vandal": vandal})[2]


def test_work_that_still_waits_is_delivered_at_the_end():
    outlets, ledger, _ = stream(
        {"quick": quick}, rows=Rows.of(kind=Kind.KERNEL, correlation=[1, 2])
    )
    assert (outlets["quick"].delivered, ledger) == (2 * BATCHES, {})


def test_built_in_sink_is_restarted_and_loses_only_the_batch_that_it_failed_on():
    seen = []

    async def fails_on_every_third(batches):
        async for batch in batches:
            seen.append(batch)
            assert len(seen) % 3 or not len(batch)

    outlets, ledger, said = stream({"flaky": fails_on_every_third}, restarts=True)
    assert ledger == {("sink:flaky", "sink_failed"): TOTAL // 3}
    assert sum(loss.count for batch in seen for loss in batch.losses) == outlets["flaky"].dropped
    assert said.count("internal error in sink flaky") == 1


def test_sink_that_fails_at_once_is_restarted_ever_less_often_and_does_not_delay_the_end():
    starts = []

    async def never_starts(_):
        starts.append(trio.current_time())
        raise RuntimeError

    outlets, _, _ = stream({"dead": never_starts, "quick": quick}, restarts=True)
    assert starts == pytest.approx([0, 0.1, 0.3, 0.7, 0.1 * BATCHES])
    assert (outlets["dead"].dropped, outlets["quick"].dropped) == (TOTAL, 0)


def test_log_once_still_speaks_after_many_texts_and_remembers_what_repeats():
    said = queue.SimpleQueue()
    observers = Observers(lambda event: event.type == "message" and said.put(event.data["text"]))
    observers.log_once("repeated")
    assert said.get(timeout=60) == "repeated"
    for number in range(3000):
        observers.log_once("repeated")
        observers.log_once(str(number))
        assert said.get(timeout=60) == str(number)
    observers.close()
