"""The agent's end of one worker."""

import contextlib
import io
import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from subprocess import DEVNULL
from typing import Concatenate, ParamSpec, TypeVar

import trio

from ...model.errors import describe
from . import child

P = ParamSpec("P")
T = TypeVar("T")

_SLOTS = 2  # so that it has its next request while we read a reply
STALL_SECONDS = 10


class WorkerDiedError(Exception):
    pass


class Worker:
    def __init__(self) -> None:
        self.end = ""  # how it ended, once it has
        self.pid = 0
        self._cpu_s = self._taken_cpu_s = 0.0
        self.started = trio.Event()  # it is ready, or has ended
        self._slots = [io.FileIO(os.memfd_create("kinestream"), "r+") for _ in range(_SLOTS)]
        self._free, self._turn = list(range(_SLOTS)), trio.Semaphore(_SLOTS)
        self._replies = [trio.Event() for _ in range(_SLOTS)]
        self._socket, self._childs_socket = socket.socketpair()
        self._life = trio.CancelScope()

    async def run(self, command: Sequence[str]) -> None:
        """Until it dies or `stop` is called. The command gets its slots' descriptors."""
        descriptors, process = [slot.fileno() for slot in self._slots], None
        # NumPy's BLAS, which we never use, would start a thread for each core.
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "OPENBLAS_NUM_THREADS": "1",
        }
        try:
            with self._childs_socket:
                process = await trio.lowlevel.open_process(
                    [*command, *map(str, descriptors)],
                    stdin=self._childs_socket.fileno(),
                    stdout=DEVNULL,
                    pass_fds=descriptors,
                    env=os.environ | variables,
                    start_new_session=True,  # Ctrl-C is for the agent, which needs it to drain
                )
            self.pid = process.pid
            with self._life:
                await self._listen()
                self.end = _ending(await process.wait())
        except OSError as error:
            self.end = f"could not start: {describe(error)}"
        finally:
            self.stop("was stopped")
            self._socket.close()
            for slot in self._slots:
                slot.close()
            if process:
                process.kill()
                with trio.move_on_after(1, shield=True):
                    await process.wait()

    async def _listen(self) -> None:
        with contextlib.suppress(ConnectionError):
            await trio.lowlevel.wait_readable(self._socket)
            while number := self._socket.recv(1):
                (self.started if number == child.READY else self._replies[number[0]]).set()
                await trio.lowlevel.wait_readable(self._socket)

    def take_cpu_s(self) -> float:
        taken_s, self._taken_cpu_s = self._taken_cpu_s, max(self._cpu_s, self._taken_cpu_s)
        return self._taken_cpu_s - taken_s

    def stop(self, why: str) -> None:
        self.end = self.end or why
        self._life.cancel()
        for event in (self.started, *self._replies):
            event.set()

    async def call(
        self, method: Callable[Concatenate[child.Guests, P], T], *arguments: P.args, **_: P.kwargs
    ) -> tuple[T, int]:
        """Returns the result and how long it took. Raises WorkerDiedError."""
        async with self._turn:
            number = self._free.pop()
            try:
                if not self.end:
                    await self._ask(number, (method, *arguments))
                if not self.end:
                    result, busy_ns, self._cpu_s = child.read(self._slots[number])
                    return result, busy_ns
            except ConnectionError:
                await self._wait_for(self._replies[number])  # to learn how it ended
            except Exception as error:
                self.stop(f"could not be reached: {describe(error)}")
            finally:
                self._free.append(number)
        raise WorkerDiedError

    async def _ask(self, number: int, request: object) -> None:
        self._replies[number] = trio.Event()
        child.write(self._slots[number], request)
        self._socket.sendall(bytes([number]))
        await self._wait_for(self._replies[number])

    async def _wait_for(self, reply: trio.Event) -> None:
        """Counts seconds and not the clock, since it may have been frozen together with us."""
        for _ in range(STALL_SECONDS):
            with trio.move_on_after(1):
                await reply.wait()
                return
        self.stop(f"gave no answer in {STALL_SECONDS} s")


def _ending(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
