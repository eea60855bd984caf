"""Runs trace files through the pipeline of a live agent, into memory or into a store."""

import contextlib
from collections.abc import Callable

import trio

from ..sources.files.loaded_trace import LoadedTrace
from ..sources.files.player import Player
from ..stream.config.settings import Config
from ..stream.model.batch import Relayed, Shipment
from ..stream.model.errors import KinestreamError
from ..stream.recording.memory import MemoryRecording
from ..stream.runtime.control import Control
from ..stream.runtime.observers import Observers, say
from ..stream.runtime.pipeline import Pipeline
from ..stream.runtime.status import Status
from ..stream.runtime.supervisor import NamedSink, Sink


def warn(text: str) -> None:
    say(f"warning: {text}")


def play(
    config: Config,
    traces: list[LoadedTrace],
    make_sink: Callable[[Status, Observers], Sink] | None = None,
    prepare: Callable[[Shipment], Shipment] = lambda shipment: shipment,
) -> MemoryRecording:
    with contextlib.closing(Observers()) as observers:
        status, control = Status(live=False), Control(config.collection)
        status.recording = MemoryRecording(keeps_all_names=not make_sink)
        sinks = [NamedSink("report", make_sink(status, observers))] if make_sink else []

        async def run() -> None:
            send, receive = trio.open_memory_channel[Shipment | Relayed](1)
            pipeline = Pipeline(config, control, status, observers, sinks)
            async with trio.open_nursery() as nursery, send:
                nursery.start_soon(pipeline.run, receive)
                await Player(traces, config).run(send, prepare)

        try:
            trio.run(run)
        except* KeyboardInterrupt:
            raise KeyboardInterrupt from None
    stages = {dropped.stage for dropped in status.ledger.listed()}
    if any(outlet.dropped for outlet in status.outlets) or stages & {"agent", "store"}:
        raise KinestreamError("the analysis did not finish")
    return status.recording
