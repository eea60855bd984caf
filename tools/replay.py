"""`kinestream replay`, and the simulated demo, which is a replay too."""

import contextlib
import os
import signal
from collections.abc import Sequence
from pathlib import Path

import trio
from tqdm import tqdm

from ..sources import simulator
from ..sources.replay.loader import Loader, find_files
from ..sources.replay.player import Player
from ..stream.batch import Shipment
from ..stream.config import Config
from ..stream.session import Session
from .agent import Agent, open_session
from .endpoints import announcement, prepare

_PROGRESS_AFTER_SECONDS = 2


def replay(config: Config, paths: Sequence[Path], speed: float, loop: bool) -> int:
    files = find_files(paths)
    with prepare(config) as port, open_session(config, live=False) as session:
        # In a log, a bar that redraws ten times a second is only noise.
        interval_s = 0.2 if os.isatty(2) else 10
        size = sum(path.stat().st_size for path in files)
        bar = tqdm(
            desc="kinestream: reading",
            total=size,
            unit="B",
            unit_scale=True,
            delay=_PROGRESS_AFTER_SECONDS,
            mininterval=interval_s,
        )
        loader = Loader(lambda text: session.observers.log(text, "warning"), bar.update)
        with contextlib.closing(loader.spool):
            with bar:
                recordings = loader.load(files)
            session.observers.log(announcement(port, config))
            agent = Agent(session, port, Player(recordings, speed, loop).run)
            agent.run()
    return _status(agent)


def simulate(config: Config, seconds: float) -> int:
    with prepare(config) as port, open_session(config, live=True) as session:
        loader = Loader(session.observers.log, lambda _: None)
        player = Player(
            [loader.record(simulator.simulated_events(), simulator.HEADER)], 1.0, loop=True
        )

        async def source(send: trio.MemorySendChannel[Shipment], session: Session) -> None:
            with trio.move_on_after(seconds):
                await player.run(send, session)

        session.observers.log(announcement(port, config))
        session.observers.log(
            f"a simulated training job on a simulated GPU runs for {seconds:g} s; Ctrl-C ends it"
        )
        with contextlib.closing(loader.spool):
            agent = Agent(session, port, source)
            agent.run()
    return _status(agent)


def _status(agent: Agent) -> int:
    """Being stopped is how a demo or a loop ends, and the drain was clean."""
    return 0 if agent.has_drained else 128 + (agent.stopped_by or signal.SIGINT)
