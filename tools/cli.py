"""The command line. Each command imports what it needs, so that `run` starts its job quickly."""

import math
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ..sources.collector.injection import without_injection
from ..stream.config.capture_request import Request, parse_request
from ..stream.config.key_values import ConfigError, read_entries
from ..stream.config.options import Option
from ..stream.config.settings import DEFAULT_URL, Config
from ..stream.config.values import parse_number
from ..stream.model.errors import KinestreamError, describe
from ..stream.runtime.observers import say
from .flags import agent_options, hub_options, options_named
from .launcher import CommandError, run_job

_COMMAND_LINE = click.core.ParameterSource.COMMANDLINE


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
@click.option(
    "--attach",
    type=Path,
    envvar="KINESTREAM_ATTACH",
    metavar="PATH",
    help="Join the agent that serves this socket, and start none.",
)
@agent_options
def run(config: Config, command: tuple[str, ...], attach: Path | None) -> int:
    """Profile COMMAND and all its child processes, and exit with its status."""
    if not command:
        raise ConfigError("give the command to profile, as in: kinestream run -- python train.py")
    if attach:
        from .attach import attach as become_job

        context = click.get_current_context()
        flags = {
            one for one in context.params if context.get_parameter_source(one) == _COMMAND_LINE
        }
        become_job(config, attach, command, bool(flags - {"attach", "job", "command"}))
    return run_job(config, command)


@kinestream.command()
@click.option(
    "--socket",
    "path",
    type=Path,
    envvar="KINESTREAM_SOCKET",
    metavar="PATH",
    help="Where jobs attach. [$XDG_RUNTIME_DIR/kinestream.sock; none for a hub]",
)
@hub_options
def serve(config: Config, path: Path | None) -> int:
    """Run an agent that jobs join and leave, or with --subscribe a hub for many hosts."""
    _single_threaded_numpy()
    from .serve import serve

    return serve(config, path)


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
    from ..sources.gpu.cuda_probe import probe

    if not simulated and probe(without_injection(os.environ)).get("devices"):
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


_paths = click.Path(path_type=Path, readable=False)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_top = click.option(
    "--top", default=10, type=click.IntRange(1), metavar="N", help="Rows in each table. [10]"
)


@kinestream.command()
@click.argument("paths", nargs=-1, required=True, type=_paths)
@_top
@_json
@options_named("hang_seconds", "slow_step_factor")
def report(config: Config, paths: tuple[Path, ...], top: int, as_json: bool) -> int:
    """Say where the time went in trace files or folders."""
    _single_threaded_numpy()
    from .report.command import report

    return report(config, paths, top, as_json)


@kinestream.command()
@click.argument("before", type=_paths)
@click.argument("after", type=_paths)
@click.option(
    "--fail-over", metavar="PERCENT", help="Exit with 1 if step or GPU time grew by more than this."
)
@_top
@_json
def diff(before: Path, after: Path, fail_over: str | None, top: int, as_json: bool) -> int:
    """Rank what changed per step, by kernel and op, from trace BEFORE to trace AFTER."""
    percent = Option("fail_over", "", lambda text: parse_number(text.removesuffix("%")), "")
    limit = None if fail_over is None else percent.read(fail_over, "--fail-over")
    _single_threaded_numpy()
    from .report.command import diff

    return diff(before, after, limit, top, as_json)


_url = click.argument("url", default=DEFAULT_URL, envvar="KINESTREAM_URL")
_token = click.option("--token", metavar="TEXT", help="The agent's token, if it has one.")


@kinestream.command()
@_url
@click.option("--seconds", default="10", metavar="S", help="Sum up the last S seconds. [10]")
@click.option("--once", is_flag=True, help="Print one table and exit, as with no terminal.")
@_token
def top(url: str, seconds: str, once: bool, token: str | None) -> int:
    """Show a running agent's answers as a live table."""
    period = Option("seconds", "", lambda text: parse_number(text, 0.001, 1e8), "")
    period_s = period.read(seconds, "--seconds")
    _single_threaded_numpy()
    from .top import top

    return top(url, token, period_s, once)


@kinestream.command()
@_url
@click.option("--kind", "kinds", multiple=True, metavar="LIST", help="Only these kinds.")
@click.option("--pid", "pids", multiple=True, type=int, help="Only this process. Repeatable.")
@click.option("--name", metavar="PATTERN", help="Only names that match this shell pattern.")
@click.option("--history", is_flag=True, help="Begin with what the agent still holds.")
@_token
def tail(url: str, **selection: Any) -> int:
    """Print the activities of a running agent as JSON lines."""
    _single_threaded_numpy()
    from ..sources.subscription import Subscription
    from .tail import tail

    return tail(Subscription(url, **selection))


@kinestream.command()
@_url
@click.option("--last", metavar="S", help="Save the last S seconds, from the flight recorder.")
@click.option("--next", "coming", metavar="S", help="Save the next S seconds.")
@click.option(
    "--config", type=Path, metavar="FILE", help="Save what Kineto's KEY=VALUE keys ask for."
)
@click.option("-o", "--output", type=Path, metavar="DIR", help="Where the files go.")
@_token
def capture(
    url: str,
    last: str | None,
    coming: str | None,
    config: Path | None,
    output: Path | None,
    token: str | None,
) -> int:
    """Save a window from a running agent, and print the paths of its files."""
    if [last, coming, config].count(None) != 2:
        raise ConfigError("give one of --last, --next and --config")
    seconds = Option("seconds", "", lambda text: parse_number(text, 0.001, 7 * 86400), "")
    request = Request(seconds=None if coming is None else seconds.read(coming, "--next"))
    if config:
        request = parse_request(read_entries(config), lambda text: say(f"warning: {text}"))
        if request == Request():
            say(f"warning: {config} asks for nothing, so the next 0.5 s are saved")
    if output:
        request = replace(request, log_file=None)
    if not (folder := output or (request.log_file and request.log_file.parent)):
        raise ConfigError("give a folder with -o")
    last_s = None if last is None else seconds.read(last, "--last")
    _single_threaded_numpy()
    from .capture import capture

    return capture(url, token, folder, request, last_s)


@kinestream.command()
@_url
@_token
def pause(url: str, token: str | None) -> None:
    """Stop collecting in the job of a running agent."""
    from .remote import set_paused

    set_paused(url, token, True)


@kinestream.command()
@_url
@_token
def resume(url: str, token: str | None) -> None:
    """Collect again after a pause."""
    from .remote import set_paused

    set_paused(url, token, False)


def main() -> None:
    """Turn each expected failure into one line and an exit status."""
    # With stdin or stdout closed, a socket would take its number. The job still finds it closed.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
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
            error.status if isinstance(error, CommandError) else 1 + isinstance(error, ConfigError)
        )
    except OSError as error:
        say(f"error: {describe(error)}" + (f": {error.filename}" if error.filename else ""))
        status = 1
    sys.exit(status)
