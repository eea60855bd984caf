import math
from functools import partial
from pathlib import Path

import click

from ...sources.files.loader import find_files
from ...sources.files.player import Player
from ...stream.config.settings import Config
from ...stream.config.values import parse_number
from ..agent.endpoints import announcement, prepare, with_usable_folders
from ..agent.inputs import sparing_inputs
from ..agent.wiring import Agent, open_session
from ..flags import PATH, agent_options, parsed_option
from ..reading import open_recordings


def _parse_speed(text: str) -> float:
    try:
        return math.inf if text.lower() == "max" else parse_number(text, least=1e-6)
    except ValueError:
        raise ValueError("is not a positive number or 'max'") from None


@click.command()
@click.argument("paths", metavar="FILES...", nargs=-1, required=True, type=PATH)
@parsed_option("--speed", "N|max", _parse_speed, "Trace seconds per second.", default=1)
@click.option("--loop", is_flag=True, help="Repeat until stopped, with times moved to the present.")
@agent_options
def replay(config: Config, paths: tuple[Path, ...], speed: float, loop: bool) -> int:
    """Stream Chrome traces, from FILES or folders, through the same pipeline."""
    files = find_files(paths)
    config = with_usable_folders(sparing_inputs(config, paths, files))
    with prepare(config) as port, open_session(config) as session:
        warn = partial(session.observers.log, level="warning")
        with open_recordings(files, warn, config.reserve_mb) as found:
            session.observers.log(announcement(port, config))
            for recording in found:
                recording.process.job = config.job or recording.process.job
            agent = Agent(session, port, live=False)
            agent.run(Player(found, config, speed, loop).run)
    return agent.exit_status
