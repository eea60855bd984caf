"""Runs the command line in the test's own process, for what is not about processes."""

import contextlib
import gc
import json
import os
import signal
import sys
from unittest import mock

import pytest
from kinestream.tools.cli import main

from .processes import DEFAULTS
from .support import Outcome


@contextlib.contextmanager
def _process_restored(folder):
    """A command takes its process for its own."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    thresholds = gc.get_threshold()
    try:
        with contextlib.chdir(folder), mock.patch.object(sys, "path", sys.path.copy()):
            yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        gc.set_threshold(*thresholds)
        gc.unfreeze()


@pytest.fixture
def cli(tmp_path, capfd):
    """As `kinestream`, but it returns once the command has ended. `run` must refuse its job."""

    def cli(*arguments, cwd=tmp_path, **env):
        variables = {name: str(value) for name, value in (DEFAULTS | env).items()}
        with contextlib.ExitStack() as stack:
            stack.enter_context(_process_restored(cwd))
            stack.enter_context(mock.patch.dict(os.environ, variables))
            stack.enter_context(
                mock.patch.object(sys, "argv", ["kinestream", *map(str, arguments)])
            )
            if arguments[0] == "run":  # which blocks our signals just before it starts the job
                accepted = AssertionError("the job was not refused")
                stack.enter_context(mock.patch("signal.pthread_sigmask", side_effect=accepted))
            capfd.readouterr()
            with pytest.raises(SystemExit) as ending:
                main()
        return Outcome(cwd, ending.value.code or 0, *capfd.readouterr())

    return cli


@pytest.fixture
def report_on(cli):
    return lambda *arguments: json.loads(cli("report", "--json", *arguments).succeeds().stdout)
