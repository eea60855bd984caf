"""The agent goes on while a thread makes a long answer, which is for the moment it was asked."""

import contextlib
import gzip
import json
import socket
import threading
import time
from functools import partial

import pytest
import trio
import trio.testing
from kinestream.sinks.websocket import limits, view_messages
from kinestream.sinks.websocket.server import Server
from kinestream.sinks.websocket.stream_route import StreamRoute
from kinestream.sinks.websocket.timeline import lookup
from kinestream.sinks.websocket.timeline.timeline import Timeline
from kinestream.sinks.websocket.view_route import ViewRoute
from kinestream.stream.config.settings import Config
from kinestream.stream.config.trace_ids import TraceIds
from kinestream.stream.model.kinds import GPU_WORK
from kinestream.stream.runtime.control import Control
from kinestream.stream.runtime.history import History, weight_of
from kinestream.stream.runtime.observers import Observers
from kinestream.stream.runtime.status import Status
from kinestream.tools.agent import downloads
from websockets.sync.client import connect

from tests.random_jobs import START, Plan, record, shipments_of
from tests.sinks.websocket.test_view_route import next_of
from tests.support import PATIENCE_S

LONG_NS = 100 * 10**9


@pytest.fixture(scope="module")
def batches(tmp_path_factory):
    return record(tmp_path_factory.mktemp("job"), shipments_of(Plan(steps=60), 1)).batches


class Memory:
    """It has the first third of a job, whose activities it lets go when the rest comes."""

    def __init__(self, batches):
        first, self._rest = batches[: len(batches) // 3], batches[len(batches) // 3 :]
        self.status, self._history = Status(), History()
        shared = self.status, Control(Config().collection), TraceIds()
        self.stream = StreamRoute(self._history, *shared)
        self.route = ViewRoute(view_messages.ViewMessages(Timeline(self._history), *shared))
        self._add(first)

    def _add(self, batches):
        for batch in map(self._history.add, batches):
            self.status.recording.add(batch, self._history.copy_of(batch))
            self.route.add(batch)

    def add_the_rest(self):
        self._history.limit_bytes = sum(map(weight_of, self._rest))
        self._add(self._rest)
        assert self._history.forgotten_ns


class Gate:
    """Holds up the first call of a function."""

    def __init__(self, monkeypatch, module, name):
        self.reached, self.opened, work = (
            threading.Event(),
            threading.Event(),
            getattr(module, name),
        )

        def held_up(*arguments):
            if not self.reached.is_set():
                self.reached.set()
                assert self.opened.wait(PATIENCE_S)
            return work(*arguments)

        monkeypatch.setattr(module, name, held_up)


def with_a_server(batches, client):
    """Returns `client(memory, open_view)`, which runs on a thread."""

    async def main(listener):
        memory, url = Memory(batches), f"ws://127.0.0.1:{listener.getsockname()[1]}/view"
        server = Server(Config(), memory.stream, memory.route, None, {}, observers)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(server.run, [listener])
            open_view = partial(connect, url, proxy=None, max_size=None, max_queue=None)
            found = await trio.to_thread.run_sync(client, memory, open_view)
            nursery.cancel_scope.cancel()
        return found

    with contextlib.closing(Observers()) as observers:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            return trio.run(main, listener)


def questions(batches):
    """Each with the type of its answer, and the function that takes the time."""
    first = next(batch for batch in batches if batch.rows.is_kind(GPU_WORK).any())
    work = first.rows.where(first.rows.is_kind(GPU_WORK))
    stretch = {"start_ns": START, "span_ns": LONG_NS}
    place = {"start_ns": int(work["start_ns"][0]), "process": first.process.key}
    summary = "summary", view_messages, "summary_of"
    return {
        "exact": ({"type": "summary", "start_ns": START + 10**8, "span_ns": 10**9}, *summary),
        "whole": ({"type": "summary", **stretch}, *summary),
        "following": ({"type": "summary", "span_ns": 10**9}, *summary),
        "search": ({"type": "search", "text": "Step"}, "found", lookup, "search"),
        "select": ({"type": "select", **place}, "selection", lookup, "select"),
        "matches": (
            {"type": "view", "pixels": 99, "match": "Step", **stretch},
            *("frame", view_messages, "frame"),
        ),
    }


@pytest.mark.parametrize("name", ["exact", "whole", "following", "search", "select", "matches"])
def test_the_stream_and_other_viewers_go_on_and_do_not_change_an_answer(batches, name, monkeypatch):
    request, answer, *work = questions(batches)[name]

    def undisturbed(_, open_view):
        with open_view() as viewer:
            viewer.send(json.dumps(request))
            return next_of(viewer, answer)

    def disturbed(memory, open_view):
        with open_view() as viewer, open_view() as other:
            viewer.send(json.dumps(request))
            assert gate.reached.wait(PATIENCE_S)
            trio.from_thread.run_sync(memory.add_the_rest)
            other.send(json.dumps({"type": "view", "span_ns": LONG_NS, "pixels": 99}))
            assert next_of(other, "frame")["lanes"]
            gate.opened.set()
            return next_of(viewer, answer)

    expected = with_a_server(batches, undisturbed)
    assert any(expected.get(key) for key in ("processes", "count", "activity", "matches"))
    assert name != "exact" or expected["exact"]
    gate = Gate(monkeypatch, *work)
    assert with_a_server(batches, disturbed) == expected


def test_the_stream_goes_on_while_a_download_is_gathered(batches, monkeypatch):
    async def main():
        memory, bodies = Memory(batches), []
        route = downloads.download_route(memory.status.recording, None, TraceIds())

        async def download():
            reply = await route({"start_ns": [str(START)], "end_ns": [str(START + LONG_NS)]}, "")
            bodies.append(json.loads(gzip.decompress(reply.body))["traceEvents"])

        await download()
        gate = Gate(monkeypatch, downloads, "excerpts_of")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(download)
            assert await trio.to_thread.run_sync(gate.reached.wait, PATIENCE_S)
            memory.add_the_rest()
            gate.opened.set()
        return bodies

    undisturbed, disturbed = trio.run(main)
    assert undisturbed == disturbed


def test_a_thread_s_time_counts_towards_the_viewers_share_also_if_its_viewer_leaves(monkeypatch):
    thread = threading.local()
    monkeypatch.setattr(time, "thread_time", lambda: getattr(thread, "spent_s", 0))

    async def main():
        share = limits.CpuShare()

        def work():
            thread.spent_s = time.thread_time() + 10
            trio.from_thread.run_sync(leaving.cancel)

        with trio.CancelScope() as leaving:
            await share.on_thread(lambda: work)
        clock.autojump_threshold = 0
        async with share.turn():
            return trio.current_time()

    clock = trio.testing.MockClock()
    waited_s = trio.run(main, clock=clock)
    assert waited_s == pytest.approx((10 - limits.VIEW_CPU_BURST_S) / limits.VIEW_CPU_SHARE)
