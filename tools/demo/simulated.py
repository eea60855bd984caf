"""The demo on a machine with no GPU: a made-up job, replayed in a loop."""

import contextlib

import trio

from ...sources import simulator
from ...sources.files.loader import Loader
from ...sources.files.player import Player
from ...stream.config.settings import Config
from ...stream.model.process import SIMULATOR
from ...stream.runtime.pipeline import Sender
from ..agent.endpoints import announcement, prepare, with_usable_folders
from ..agent.wiring import Agent, open_session


def simulate(config: Config, seconds: float) -> int:
    config = with_usable_folders(config)
    with prepare(config) as port, open_session(config) as session:
        loader = Loader(session.observers.log, lambda _: None)
        recordings = [
            loader.record(events, simulator.header_of(rank))
            for rank, events in enumerate(simulator.simulated_ranks())
        ]
        for recording in recordings:
            recording.process.origin = SIMULATOR
        player = Player(recordings, config, 1.0, loop=True)

        async def source(send: Sender) -> None:
            with trio.move_on_after(seconds):
                await player.run(send)

        session.observers.log(announcement(port, config))
        session.observers.log(
            f"a simulated training job on a simulated GPU runs for {seconds:g} s; Ctrl-C ends it"
        )
        with contextlib.closing(loader.spool):
            agent = Agent(session, port)
            agent.run(source)
    return agent.exit_status
