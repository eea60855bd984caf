"""Starts the programs that the benchmarks measure or need."""

import contextlib
import functools
import importlib
import os
import select
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, check_call
from typing import Any, NamedTuple

import msgspec

from .load import Made

KINESTREAM = [sys.executable, "-m", "kinestream"]
TORCH_JOB = [sys.executable, "-m", f"{__package__}.jobs"]
LOAD = [sys.executable, "-m", f"{__package__}.load"]
RELEASE = "89d9484"  # the commit that the agent's own cost is compared with


class Job:
    """A running TORCH_JOB or LOAD. It calls the function that it is told, and prints the result."""

    def __init__(self, process: Popen[bytes]) -> None:
        assert process.stdin and process.stdout
        self._stdin, self._stdout = process.stdin, process.stdout

    def tell(self, function: str, **arguments: object) -> None:
        self._stdin.write(msgspec.json.encode([function, arguments]) + b"\n")
        self._stdin.flush()

    def end(self) -> None:
        """It exits once it has done what it was told."""
        self._stdin.close()

    def has_answered(self) -> bool:
        return bool(select.select([self._stdout], [], [], 0)[0])

    def answer(self) -> Any:
        return msgspec.json.decode(self._stdout.readline())

    def made(self) -> Made:
        return Made(*self.answer())

    def ask(self, function: str, **arguments: object) -> Any:
        self.tell(function, **arguments)
        return self.answer()


@contextlib.contextmanager
def started(
    command: list[str], variables: dict[str, str] | None = None, *, is_quiet: bool = False
) -> Iterator[Job]:
    environment = os.environ | (variables or {})
    if command[-1] == LOAD[-1]:
        environment["KINESTREAM_LIBCUPTI"] = os.environ["BENCH_LIBCUPTI"]
    errors = DEVNULL if is_quiet else None
    with Popen(command, stdin=PIPE, stdout=PIPE, stderr=errors, env=environment) as process:
        yield Job(process)


def alone(function: str) -> Any:
    """What a function of TORCH_JOB returns in a fresh process with no agent."""
    with started(TORCH_JOB, is_quiet=True) as job:
        return job.ask(function)


alone_once = functools.cache(alone)  # for a slow peer that several figures share


class Usage(NamedTuple):
    cpu_s: float
    wall_s: float
    peak_mb: float


def usage_of(*command: object) -> Usage:
    began = time.monotonic()
    process = Popen(list(map(str, command)), stdout=DEVNULL, stderr=DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"{process.args!r} failed")
    return Usage(used.ru_utime + used.ru_stime, time.monotonic() - began, used.ru_maxrss / 1000)


def release() -> list[str]:
    """The `kinestream` command of RELEASE, built from this repository, with its own libraries."""
    root = Path(__file__).parents[2]
    if not (command := root / "build" / RELEASE / "bin/kinestream").exists():
        check_call([sys.executable, "-m", "venv", command.parents[1]])
        check_call([command.with_name("pip"), "install", "-q", f"git+file://{root}@{RELEASE}"])
    return [str(command)]


@contextlib.contextmanager
def chromium_tab(**options: object) -> Iterator[Any]:
    with importlib.import_module("playwright.sync_api").sync_playwright() as playwright:
        with playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser:
            yield browser.new_page(**options)
