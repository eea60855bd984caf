"""The right to read a process's stacks from outside."""

import os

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


def has_ended(pid: int) -> bool:
    """Its connection says so only once all that it has sent is read."""
    fields = stat_fields(pid)
    return bool(pid) and (not fields or bool(int(fields[6]) & _EXITING))


def _is_denied(pid: int) -> bool:
    """The kernel's rule for this file is that for reading a process with a system call."""
    try:
        open(f"/proc/{pid}/mem", "rb").close()
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


async def get_access(peer: Peer) -> None:
    """Under Yama a process can name one reader, so one that lets us in keeps its own choice."""
    if not (pid := peer.seen_pid):
        raise SamplerError("the job is in a pid namespace that the agent cannot see")
    if has_ended(pid):
        raise SamplerError("the process has ended")
    if _is_denied(pid) and pid == peer.process.pid:
        peer.send(frames.stack_orders_frame(reader=os.getpid()))
        with trio.move_on_after(_GRANT_SECONDS):
            while _is_denied(pid):
                await trio.sleep(0.02)
    if _is_denied(pid):
        raise DeniedError
