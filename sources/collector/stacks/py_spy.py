"""Runs py-spy. It writes only as it ends, so a stream of stacks is one recording after another."""

import contextlib
import functools
import importlib.metadata
import os
import re
import shutil
import signal
import subprocess
import time

import trio

from ....stream.model.errors import describe
from ....stream.model.rows import FOREVER
from ..peers import Peer
from .access import DeniedError, SamplerError, get_access
from .formats import SeenStack, logged_start_ns, read_recording

LONGEST_SECONDS = 30  # it then ends by itself, also if the agent has been killed
_MOST_BYTES = 64 << 20
_DENIED = re.compile(rb"Permission [Dd]enied|Operation not permitted")
_READY = b"Sampling process"
_HANDLER_SECONDS = 0.05  # after it is ready, until it has a handler for SIGINT
_PATIENCE_SECONDS = 10.0


@functools.cache
def _program() -> str:
    """Ours, since the folder of an installed tool's commands need not be on the PATH."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("py-spy") or ():
            if file.name == "py-spy" and os.access(path := str(file.locate()), os.X_OK):
                return path
    return shutil.which("py-spy") or "py-spy"


class PySpyRun:
    """One run of py-spy, which never stops the process that it reads."""

    def __init__(self, peer: Peer, hz: int, before: "PySpyRun | None" = None) -> None:
        """`before` is stopped once this one samples, so that there is no gap between them."""
        self.peer, self.hz = peer, hz
        self.began_ns, self.cpu_ns = time.time_ns(), 0
        self.ready, self.stop, self._ended = trio.Event(), trio.Event(), trio.Event()
        self._before, self._output = before, bytearray()
        self._until_ns = FOREVER  # when its successor began to sample

    async def run(self, seconds: float = LONGEST_SECONDS) -> list[SeenStack]:
        """Until `stop` is set or the process ends, and after `before`. Raises SamplerError."""
        try:
            await get_access(self.peer)
            await self._record(seconds)
            if before := self._stop_before():
                await before._ended.wait()
            return self._read()
        finally:
            self._stop_before()
            self._before = None
            self._ended.set()

    def _stop_before(self) -> "PySpyRun | None":
        if self._before:
            self._before.stop.set()
        return self._before

    async def _record(self, seconds: float) -> None:
        command = [
            *(_program(), "record", "--pid", self.peer.seen_pid, "--rate", self.hz),
            *("--duration", LONGEST_SECONDS, "--format", "chrometrace", "--output", "/dev/stdout"),
            *("--nonblocking", "--idle", "--threads", "--full-filenames"),
        ]
        try:
            # Not trio's, which would collect its status before we have its CPU time.
            with subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={"RUST_LOG": "py_spy::config=info"},
            ) as child:
                await self._follow(child, seconds)
        except OSError as error:
            raise SamplerError(f"py-spy cannot be run: {describe(error)}") from None

    async def _follow(self, child: subprocess.Popen[bytes], seconds: float) -> None:
        assert child.stdout
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._stop_in_time, child.pid, seconds, nursery.cancel_scope)
                while len(self._output) < _MOST_BYTES:
                    await trio.lowlevel.wait_readable(child.stdout)
                    if not (data := os.read(child.stdout.fileno(), 1 << 16)):
                        break
                    self._output += data
                    if not self.ready.is_set() and _READY in self._output:
                        if self._before:
                            self._before._until_ns = time.time_ns()
                        self.ready.set()
                nursery.cancel_scope.cancel()
        finally:
            os.kill(child.pid, signal.SIGKILL)
            _, child.returncode, usage = os.wait4(child.pid, 0)
            self.cpu_ns = round((usage.ru_utime + usage.ru_stime) * 1e9)

    async def _stop_in_time(self, pid: int, seconds: float, reading: trio.CancelScope) -> None:
        reading.relative_deadline = _PATIENCE_SECONDS
        await self.ready.wait()
        self._stop_before()
        reading.relative_deadline = seconds + _PATIENCE_SECONDS
        await trio.sleep(_HANDLER_SECONDS)
        with trio.move_on_after(seconds):
            await self.stop.wait()
        os.kill(pid, signal.SIGINT)  # it writes after its next sample
        reading.relative_deadline = _PATIENCE_SECONDS

    def _read(self) -> list[SeenStack]:
        lines = bytes(self._output).splitlines()
        trace = next((line for line in lines if line.startswith((b"[{", b"[]"))), None)
        if trace is None:
            if _DENIED.search(self._output):
                raise DeniedError
            said = next((line[7:200] for line in lines if line.startswith(b"Error: ")), b"")
            raise SamplerError(f"py-spy: {said.decode(errors='replace') or 'no recording'}")
        try:
            seen = read_recording(trace, logged_start_ns(lines[0]) or self.began_ns)
        except ValueError as error:
            raise SamplerError(f"py-spy's recording cannot be read: {error}") from None
        # Its last stack lasts until it next wakes, and would hide its successor's first ones.
        own = (stack for stack in seen if stack.start_ns < self._until_ns)
        return [stack._replace(end_ns=min(stack.end_ns, self._until_ns)) for stack in own]
