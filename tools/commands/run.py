import os
from pathlib import Path

import click

from ...stream.config.key_values import ConfigError
from ...stream.config.settings import Config
from ..flags import run_options
from ..run.attach import become_job
from ..run.launcher import run_job


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "--attach",
    type=Path,
    envvar="KINESTREAM_ATTACH",
    metavar="PATH",
    help="Join the agent that serves this socket, and start none.",
)
@click.option(
    "--join-later",
    is_flag=True,
    envvar="KINESTREAM_JOIN_LATER",
    help="With --attach, start the job even if the agent is down.",
)
@run_options
def run(config: Config, command: tuple[str, ...], attach: Path | None, join_later: bool) -> int:
    """Profile COMMAND and all its child processes, and exit with its status."""
    if not command:
        raise ConfigError("give the command to profile, as in: kinestream run -- python train.py")
    if attach:
        context = click.get_current_context()
        source, typed = context.get_parameter_source, click.core.ParameterSource.COMMANDLINE
        flags = {name for name in context.params if source(name) == typed}
        own = {"attach", "join_later", "job", "span", "step", "token", "command"}
        become_job(config, attach, command, bool(flags - own), join_later)
    if join_later and not os.environ.get("KINESTREAM_JOIN_LATER"):
        raise ConfigError("--join-later needs --attach")
    return run_job(config, command)
