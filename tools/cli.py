"""The command line: it finds the command, and turns each failure into a line and a status."""

import atexit
import io
import os
import pkgutil
import signal
import sys
from typing import cast

import click

from ..stream.config.settings import ONE_BLAS_THREAD
from ..stream.model.errors import KinestreamError, describe
from ..stream.model.redaction import redact
from ..stream.runtime.arrow_threads import skip_teardown_if_at_work
from ..stream.runtime.observers import say
from . import commands
from .own_arguments import hide_secrets_from_ps

_MODULES = [module.name for module in pkgutil.iter_modules(commands.__path__)]
_START_A_JOB = ("run", "demo", "doctor")  # whose environment must stay as it is


class _Commands(click.Group):
    """Imports only the command that is used, so that `run` starts its job quickly."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands:
            return None
        if cmd_name not in _START_A_JOB:
            os.environ.update(ONE_BLAS_THREAD)
        name = cmd_name.replace("-", "_")
        return cast(click.Command, pkgutil.resolve_name(f"{commands.__name__}.{name}:{name}"))


@click.group(
    cls=_Commands,
    commands=dict.fromkeys(module.replace("_", "-") for module in _MODULES),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="kinestream")
def kinestream() -> None:
    """An always-on GPU profiler: a live timeline, Prometheus metrics and rolling traces.

    Every agent option can also be set as KINESTREAM_<NAME>.
    """


def main() -> None:
    hide_secrets_from_ps()
    # With stdin or stdout closed, a socket would take its number. The job still finds it closed.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale lacks is still shown
        sys.stdout.reconfigure(errors="backslashreplace")
    status = 1
    atexit.register(lambda: skip_teardown_if_at_work(status))  # first, so that it runs last
    try:
        status = kinestream.main(prog_name="kinestream", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = 2
    except click.ClickException as error:
        say(f"error: {redact(error.format_message())}")
        status = 2
    except click.Abort:
        status = 128 + signal.SIGINT
    except KinestreamError as error:
        say(f"error: {error}")
        status = error.status
    except OSError as error:
        say(f"error: {describe(error)}" + (f": {error.filename}" if error.filename else ""))
        status = 1
    sys.exit(status)
