"""How a profiled process has ended: by its own word, and by the kernel's."""

import contextlib
import fcntl
import os
import re
import signal
import struct
from collections.abc import Mapping

import trio
from msgspec import structs

from ...stream.model import ending as causes
from ...stream.model.ending import Ending
from ...stream.model.redaction import redact
from ...stream.model.text import printable
from .host.oom_kills import OomWatch
from .procfs import stat_fields

_PATIENCE_SECONDS, _POLL_SECONDS = 1.0, 0.005
_LONGEST_EXCEPTION, _LONGEST_FACT = 240, 1000
_PF_EXITING, _FLAGS_FIELD, _EXIT_FIELD = 4, 6, 49
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT, _PIDFD_INFO = 0xC040FF0B, 8, struct.Struct("Q52xi")
_FAILURE = re.compile(r"([0-9]{1,18}|[1-3][0-9]{18}) (?:uncaught|exit ([0-9]{1,3}))")
_OF_TRANSPORT = re.compile(r"^Dist\w+Error|gloo|NCCL", re.IGNORECASE)
_TIMEOUT = re.compile(r"timed? ?out", re.IGNORECASE)
_LOST_PEER = re.compile(
    r"closed|reset|remote|abort|refused|broken pipe|read error|failed to recv", re.I
)
_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}
_STOPPING = {
    "SIGINT": causes.INTERRUPTED,
    "SIGKILL": causes.KILLED,
    **dict.fromkeys(("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"), causes.PREEMPTED),
}


class _StillRunningError(Exception):
    pass


class ExitWatch:
    """The agent is not the parent. `reaped` has the statuses that a parent has passed on."""

    def __init__(self, pid: int, reaped: Mapping[int, int], oom: OomWatch) -> None:
        self.oom = oom
        self._pid, self._reaped, self._pidfd = pid, reaped, -1
        with contextlib.suppress(OSError, AttributeError):
            self._pidfd = os.pidfd_open(pid)

    def close(self) -> None:
        if self._pidfd >= 0:
            os.close(self._pidfd)
            self._pidfd = -1

    async def ending(self, told: Ending | None, heard_ns: int, is_orderly: bool) -> Ending | None:
        """Call once its connection has closed. `told` is an exit that it had begun."""
        try:
            ending = _ending_by(await self._status(), told, heard_ns, is_orderly)
        except _StillRunningError:
            return None
        if ending and ending.cause == causes.KILLED and self.oom.struck():
            return structs.replace(ending, cause=causes.OUT_OF_MEMORY)
        return ending

    async def _status(self) -> int | None:
        """As `Popen.returncode`, or None if it cannot be known."""
        with trio.move_on_after(_PATIENCE_SECONDS):
            while fields := stat_fields(self._pid):
                if int(fields[_FLAGS_FIELD]) & _PF_EXITING:
                    # Another user's is always 0.
                    if (status := int(fields[_EXIT_FIELD])) or os.access(self._own_file, os.R_OK):
                        return _returncode(status)
                await trio.sleep(_POLL_SECONDS)
        if fields and not int(fields[_FLAGS_FIELD]) & _PF_EXITING:
            raise _StillRunningError
        if (kept := self._kept_status()) is not None:
            return kept
        await trio.sleep(10 * _POLL_SECONDS)
        return self._reaped.get(self._pid)

    @property
    def _own_file(self) -> str:
        return f"/proc/{self._pid}/environ"

    def _kept_status(self) -> int | None:
        """From Linux 6.15, a pidfd has it also after the parent has taken it."""
        with contextlib.suppress(OSError, ValueError):
            answer = fcntl.ioctl(
                self._pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
            )
            mask, status = _PIDFD_INFO.unpack(answer)
            return _returncode(status) if mask & _PIDFD_INFO_EXIT else None
        return None


def _returncode(status: int) -> int:
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _shortened(text: str) -> str:
    """Redacted before it is cut, and without a last word that the collector may have cut."""
    if len(text.encode(errors="replace")) >= _LONGEST_FACT:
        text = text.rpartition(" ")[0] + " …"
    text = printable(redact(text))
    return text if len(text) <= _LONGEST_EXCEPTION else text[: _LONGEST_EXCEPTION - 1] + "…"


def own_word(facts: Mapping[str, str], is_final: bool) -> Ending | None:
    """What job/failure.py has told. Until it `is_final`, an exit can yet be caught."""
    told = _FAILURE.fullmatch(facts.get("failure", ""))
    if not told or (told[2] and not is_final):
        return None
    text, cause, waited = facts.get("failure.exception", ""), causes.EXCEPTION, ""
    if not text:
        cause = causes.EXIT
    elif text.partition(":")[0] == "KeyboardInterrupt":
        cause = causes.INTERRUPTED
    elif _OF_TRANSPORT.search(text) and (_TIMEOUT.search(text) or _LOST_PEER.search(text)):
        waited = causes.TIMEOUT if _TIMEOUT.search(text) else causes.LOST_PEER
    line, status = printable(facts.get("failure.line", "")), int(told[2]) if told[2] else None
    return Ending(cause, int(told[1]), _shortened(text), "", status, line, waited)


def _ending_by(
    status: int | None, told: Ending | None, heard_ns: int, is_orderly: bool
) -> Ending | None:
    """Python can abort while it takes itself apart."""
    if status is None:
        return told or (None if is_orderly else Ending(causes.KILLED, heard_ns))
    if told and status and (status == told.status or told.exception):
        return told
    if status >= 0:
        return Ending(causes.EXIT, heard_ns, status=status) if status else None
    name = _SIGNAL_NAMES.get(-status, f"signal {-status}")
    return Ending(_STOPPING.get(name, causes.SIGNAL), heard_ns, signal=name)
