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
_HEARD_WITHIN_NS, _GRACE_NS = 10**9, 600 * 10**9
_LONGEST_EXCEPTION, _LONGEST_FACT = 240, 1000
_PF_EXITING, _FLAGS_FIELD, _EXIT_FIELD = 4, 6, 49
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT, _PIDFD_INFO = 0xC040FF0B, 8, struct.Struct("Q52xi")
_FAILURE = re.compile(r"([0-9]{1,18}|[1-3][0-9]{18}) (uncaught|printed|exit ([0-9]{1,3}))")
_OF_TRANSPORT = re.compile(r"^Dist\w+Error|gloo|NCCL|monitoredBarrier", re.IGNORECASE)
_TIMEOUT = re.compile(r"timed? ?out|monitoredBarrier", re.IGNORECASE)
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

    async def ending(
        self, printed: Ending | None, heard_ns: int, is_orderly: bool
    ) -> Ending | None:
        """Call once its connection has closed. `printed` is an exception from just before."""
        try:
            status = await self._status()
        except _StillRunningError:
            return None
        if status == 0 or (status is None and is_orderly):
            return None
        ending = Ending(causes.KILLED, heard_ns) if status is None else _by_status(status, heard_ns)
        if ending.cause == causes.KILLED and self.oom.struck():
            return structs.replace(ending, cause=causes.OUT_OF_MEMORY)
        # Python can abort while it takes itself apart.
        return printed if printed and ending.cause in (causes.EXIT, causes.SIGNAL) else ending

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


def own_word(facts: Mapping[str, str], even_printed: bool = False) -> Ending | None:
    """What job/failure.py has told. An exception that was only printed may have done no harm."""
    told = _FAILURE.fullmatch(facts.get("failure", ""))
    if not told or (told[2] == "printed" and not even_printed):
        return None
    text, at_ns, status = facts.get("failure.exception", ""), int(told[1]), told[3] and int(told[3])
    if not text:
        return _by_status(status or 1, at_ns)
    cause, waited = causes.EXCEPTION, ""
    if text.partition(":")[0] == "KeyboardInterrupt":
        cause, text = causes.INTERRUPTED, ""
    elif _OF_TRANSPORT.search(text) and (_TIMEOUT.search(text) or _LOST_PEER.search(text)):
        waited = causes.TIMEOUT if _TIMEOUT.search(text) else causes.LOST_PEER
    line = printable(facts.get("failure.line", ""))
    return Ending(cause, at_ns, _shortened(text), line=line, waited=waited)


def _by_status(status: int, at_ns: int) -> Ending:
    """A handler that exits after a signal tells so by a status of 128 more than its number."""
    if status < 0 or _SIGNAL_NAMES.get(status - 128) in ("SIGINT", "SIGTERM"):
        name = _SIGNAL_NAMES.get(abs(status) % 128, f"signal {-status}")
        return Ending(_STOPPING.get(name, causes.SIGNAL), at_ns, signal=name)
    return Ending(causes.EXIT, at_ns, status=status)


def on_request(ending: Ending, request: tuple[int, int] | None) -> Ending:
    """`request` is a signal that `run` has had, and when. Launchers answer one with kills."""
    if not request or ending.cause not in (causes.EXIT, causes.KILLED):
        return ending
    name, since_ns = _SIGNAL_NAMES[request[0]], ending.at_ns - request[1]
    if name not in _STOPPING or not -_HEARD_WITHIN_NS < since_ns < _GRACE_NS:
        return ending
    return Ending(_STOPPING[name], ending.at_ns, signal=name)
