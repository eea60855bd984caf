"""The command line. Each command imports what it needs, so that `run` starts its job quickly."""

import math
import os
import signal
import sys
from pathlib import Path

import click

from ..stream.config import Config, parse_number
from ..stream.errors import KinestreamError, describe
from ..stream.observers import say
from .launcher import CommandError, run_job
from .options import Option, UsageError, agent_options


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="kinestream")
def kinestream() -> None:
    """An always-on GPU profiler: a live timeline, Prometheus metrics and rolling traces.

    Every agent option can also be set as KINESTREAM_<NAME>.
    """


def _single_threaded_numpy() -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or it starts a thread per core that we never use


@kinestream.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
@agent_options
def run(config: Config, command: tuple[str, ...]) -> int:
    """Profile COMMAND and all its child processes, and exit with its status."""
    if not command:
        raise UsageError("give the command to profile, as in: kinestream run -- python train.py")
    return run_job(config, command)


def _parse_speed(text: str) -> float:
    try:
        return math.inf if text.lower() == "max" else parse_number(text, least=1e-6)
    except ValueError:
        raise ValueError("is not a positive number or 'max'") from None


@kinestream.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path, readable=False))
@click.option("--speed", default="1", metavar="N|max", help="Trace seconds per second. [1]")
@click.option("--loop", is_flag=True, help="Repeat until stopped, with times moved to the present.")
@agent_options
def replay(config: Config, files: tuple[Path, ...], speed: str, loop: bool) -> int:
    """Stream Chrome traces, from FILES or folders, through the same pipeline."""
    pace = Option("speed", "", _parse_speed, "").read(speed, "--speed")
    _single_threaded_numpy()
    from .replay import replay

    return replay(config, files, pace, loop)


@kinestream.command()
@click.option("--seconds", default="60", metavar="S", help="How long to run. [60]")
@click.option("--simulated", is_flag=True, help="Simulate the GPU even if there is one.")
@agent_options
def demo(config: Config, seconds: str, simulated: bool) -> int:
    """Run a bundled workload; on a machine with no GPU, a simulated one."""
    duration = Option("seconds", "", parse_number, "").read(seconds, "--seconds")
    from ..sources.cuda_probe import probe

    if not simulated and probe(every_device=False).get("devices"):
        workload = f"{__package__}.gpu_workload"
        return run_job(config, [sys.executable, "-P", "-m", workload, str(duration)])
    _single_threaded_numpy()
    from .replay import simulate

    return simulate(config, duration)


@kinestream.command()
@click.option("--build", is_flag=True, help="Compile the PyTorch observer now, into the cache.")
@click.option("--python", default=sys.executable, metavar="PATH", help="The job's Python. [ours]")
@agent_options
def doctor(config: Config, build: bool, python: str) -> int:
    """Say what works on this machine, and the fix for what does not."""
    from .doctor import doctor

    return doctor(config, python, build)


def main() -> None:
    """Turn each expected failure into one line and an exit status."""
    try:
        status = kinestream.main(prog_name="kinestream", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = 2
    except click.ClickException as error:
        say(f"error: {error.format_message()}")
        status = 2
    except click.Abort:
        status = 128 + signal.SIGINT
    except KinestreamError as error:
        say(f"error: {error}")
        status = (
            error.status if isinstance(error, CommandError) else 1 + isinstance(error, UsageError)
        )
    except OSError as error:
        say(f"error: {describe(error)}" + (f": {error.filename}" if error.filename else ""))
        status = 1
    sys.exit(status)
