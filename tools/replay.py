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
from ..stream.runtime.session import Session
from .agent import Agent, open_session
from .endpoints import announcement, prepare
from .reading import open_recordings


def replay(config: Config, paths: Sequence[Path], speed: float, loop: bool) -> int:
    files = find_files(paths)
    with prepare(config) as port, open_session(config, live=False) as session:
        with open_recordings(files, lambda text: session.observers.log(text, "warning")) as found:
            session.observers.log(announcement(port, config))
            for recording in found:
                recording.process.job = config.job or recording.process.job
            agent = Agent(session, port, Player(found, speed, loop).run)
            agent.run()
    return agent.status


def simulate(config: Config, seconds: float) -> int:
    with prepare(config) as port, open_session(config, live=True) as session:
        loader = Loader(session.observers.log, lambda _: None)
        recording = loader.record(simulator.simulated_events(), simulator.HEADER)
        recording.process.origin = SIMULATOR
        player = Player([recording], 1.0, loop=True)

        async def source(send: Sender, session: Session) -> None:
            with trio.move_on_after(seconds):
                await player.run(send, session)

        session.observers.log(announcement(port, config))
        session.observers.log(
            f"a simulated training job on a simulated GPU runs for {seconds:g} s; Ctrl-C ends it"
        )
        with contextlib.closing(loader.spool):
            agent = Agent(session, port, source)
            agent.run()
    return agent.status
