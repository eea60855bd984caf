"""A process whose stacks are read from outside, and the right to do so."""

import os
from collections.abc import Callable

import trio

from ....stream.model.errors import KinestreamError
from .. import frames
from ..peers import Peer
from ..procfs import stat_fields

PTRACE_FIX = (
    "add the SYS_PTRACE capability to the container, or set kernel.yama.ptrace_scope to 0 or 1, "
    "and run the agent as the job's user"
)
_GRANT_SECONDS = 0.5
_EXITING = 0x4  # among the kernel's flags of a process. A zombie has it too


class SamplerError(KinestreamError):
    pass


class DeniedError(SamplerError):
    def __init__(self) -> None:
        super().__init__("reading another process is denied here")


class Target:
    def __init__(self, peer: Peer, pid: int, send: Callable[[bytes], None]) -> None:
        """`pid` is as the agent sees it, or 0 for a process in a namespace that it cannot see."""
        self.peer, self.pid, self.send = peer, pid, send
        self.failures = 0  # recordings in a row that found no DataLoader worker

    @property
    def has_ended(self) -> bool:
        """Its connection says so only once all that it has sent is read."""
        fields = stat_fields(self.pid)
        return bool(self.pid) and (not fields or bool(int(fields[6]) & _EXITING))

    def _is_denied(self) -> bool:
        """The kernel's rule for this file is that for reading a process with a system call."""
        try:
            open(f"/proc/{self.pid}/mem", "rb").close()
        except OSError as error:
            return isinstance(error, PermissionError)
        return False

    async def get_access(self) -> None:
        """Under Yama a process can name one reader, so one that lets us in keeps its own choice."""
        if not self.pid:
            raise SamplerError("the job is in a pid namespace that the agent cannot see")
        if self.has_ended:
            raise SamplerError("the process has ended")
        if self._is_denied() and self.pid == self.peer.process.pid:
            self.send(frames.stack_orders_frame(reader=os.getpid()))
            with trio.move_on_after(_GRANT_SECONDS):
                while self._is_denied():
                    await trio.sleep(0.02)
        if self._is_denied():
            raise DeniedError
