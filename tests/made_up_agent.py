"""The real pipeline on a fake clock, fed made-up shipments of one job."""

import trio
import trio.testing
from kinestream.stream.config.settings import Config
from kinestream.stream.model.batch import Shipment
from kinestream.stream.model.process import COLLECTOR, Process
from kinestream.stream.model.rows import Rows
from kinestream.stream.runtime.control import Control
from kinestream.stream.runtime.observers import Observers
from kinestream.stream.runtime.pipeline import Pipeline
from kinestream.stream.runtime.status import Status
from kinestream.stream.runtime.supervisor import NamedSink

from .activities import SECOND

START = 4 * 10**9 * SECOND  # ahead of the wall clock, so that the agent never seems to be behind


class MadeUpAgent:
    def __init__(self, **options):
        self.config, self.now = Config(**options), START
        self.process = Process(1, started_ns=START, origin=COLLECTOR)
        self.control = Control(self.config.collection)
        self.batches, self._events = [], []

    def run(self, job):
        """`job` is an async function of no arguments, which calls `ship`."""
        observers = Observers(self._events.append)

        async def collect(batches):
            async for batch in batches:
                self.batches.append(batch)

        async def main():
            sinks = [NamedSink("test", collect)]
            pipeline = Pipeline(self.config, self.control, Status(), observers, sinks)
            self._send, receive = trio.open_memory_channel(0)
            async with trio.open_nursery() as nursery, self._send:
                nursery.start_soon(pipeline.run, receive)
                await job()

        trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
        observers.close(patience_s=60)
        assert not self.messages("error")
        return self

    async def ship(self, until_ns, *rows, open_spans=(), **more):
        """Lets the time pass, and returns once the agent has dealt with the shipment."""
        await trio.sleep((until_ns - self.now) / SECOND)
        self.now = until_ns
        more |= {"open_spans": Rows.concat(open_spans), "clock_ns": until_ns, "steady_ns": until_ns}
        await self._send.send(Shipment(self.process, Rows.concat(rows), **more))
        await trio.testing.wait_all_tasks_blocked()

    @property
    def incidents(self):
        return [event.data for event in self._events if event.type == "incident"]

    def messages(self, level="info"):
        told = (event.data for event in self._events if event.type == "message")
        return [message["text"] for message in told if message["level"] == level]
