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
@run_options
def run(config: Config, command: tuple[str, ...], attach: Path | None) -> int:
    """Profile COMMAND and all its child processes, and exit with its status."""
    if not command:
        raise ConfigError("give the command to profile, as in: kinestream run -- python train.py")
    if attach:
        context = click.get_current_context()
        flags = {
            one
            for one in context.params
            if context.get_parameter_source(one) == click.core.ParameterSource.COMMANDLINE
        }
        become_job(
            config, attach, command, bool(flags - {"attach", "job", "span", "step", "command"})
        )
    return run_job(config, command)
