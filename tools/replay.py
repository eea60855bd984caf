"""`kinestream replay`, and the simulated demo, which is a replay too."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import trio

from ..sources import simulator
from ..sources.files.loader import Loader, find_files
from ..sources.files.player import Player
from ..stream.config.settings import Config
from ..stream.model.process import SIMULATOR
from ..stream.runtime.pipeline import Sender
from .agent import Agent, open_session
from .endpoints import announcement, prepare
from .reading import open_recordings


def replay(config: Config, paths: Sequence[Path], speed: float, loop: bool) -> int:
    files = find_files(paths)
    with prepare(config) as port, open_session(config) as session:
        with open_recordings(files, lambda text: session.observers.log(text, "warning")) as found:
            session.observers.log(announcement(port, config))
            for recording in found:
                recording.process.job = config.job or recording.process.job
            agent = Agent(session, port, live=False)
            agent.run(Player(found, config, speed, loop).run)
    return agent.exit_status


def simulate(config: Config, seconds: float) -> int:
    with prepare(config) as port, open_session(config) as session:
        loader = Loader(session.observers.log, lambda _: None)
        recording = loader.record(simulator.simulated_events(), simulator.HEADER)
        recording.process.origin = SIMULATOR
        player = Player([recording], config, 1.0, loop=True)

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
