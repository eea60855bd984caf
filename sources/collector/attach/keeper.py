"""Runs gdb on a job, and sees that the job runs on afterwards, whatever becomes of the agent.

It is a program of its own, with the standard library only: `keeper.py PID COMMANDS`. It prints
what gdb has printed. The commands echo ATTACHING before they attach, and CALLING before they first
change the job or call a function of it.

gdb sends SIGSTOP to each thread and waits for it. One in an uninterruptible wait takes the signal
only when that ends, and if gdb is gone by then, the whole job stops. Before the first call, gdb can
be killed if the signal is taken back. After it, the job's registers are known only to gdb.
"""

import contextlib
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ATTACHING, CALLING = "kinestream: attaching", "kinestream: calling"
HELD_UP = os.EX_TEMPFAIL  # the exit status if nothing was done, and a later try may work
UNWIND = signal.SIGURG  # makes gdb abandon a call. A job that gets it by mistake ignores it
_STOP_SIGNALS = signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU
_LOOK_SECONDS = 0.02
_BLOCKED_SECONDS = 0.2  # a read from a working disk ends sooner
_START_SECONDS, _ATTACH_SECONDS, _CALL_SECONDS = 30.0, 10.0, 2.0


def thread_states(pid: int) -> dict[int, str]:
    """The letter of each thread's state."""
    states = {}
    with contextlib.suppress(OSError):
        for tid in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError, IndexError):
                stat = Path(f"/proc/{pid}/task/{tid}/stat").read_bytes()
                states[int(tid)] = stat.rpartition(b")")[2].split()[0].decode()
    return states


def blocked_threads(pid: int) -> set[int]:
    return {tid for tid, state in thread_states(pid).items() if state in "DI"}


def _stop_signals_sent_to(pid: int) -> list[signal.Signals]:
    """Those of other programs, which go to the process. gdb's go to a thread."""
    stops = [signal.SIGSTOP] * ("T" in thread_states(pid).values())
    with contextlib.suppress(OSError):
        if found := re.search(rb"\nShdPnd:\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes()):
            stops += [stop for stop in _STOP_SIGNALS if int(found[1], 16) >> (stop - 1) & 1]
    return stops


def awaited_of(pid: int) -> str:
    """What has to happen before gdb may attach, if anything."""
    if _stop_signals_sent_to(pid):
        return "it is no longer stopped"
    return "none of its threads is in an uninterruptible wait" if blocked_threads(pid) else ""


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, number)


class _Gdb:
    def __init__(self, pid: int, commands_path: str) -> None:
        self._pid = pid
        # A pipe could fill or break, and a disk could freeze, while gdb holds the job.
        self.output, self.errors = os.memfd_create("output"), os.memfd_create("errors")
        self._process = subprocess.Popen(
            ["gdb", "--nx", "--batch", "--readnever", "--command", commands_path],
            stdout=self.output,
            stderr=self.errors,
            env=os.environ | {"DEBUGINFOD_URLS": ""},
            process_group=0,
        )

    def _has_said(self, mark: str) -> bool:
        return mark in _text_of(self.output)

    def _is_running(self) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_LOOK_SECONDS)
        return self._process.returncode is None

    def watch_attaching(self) -> int:
        """Until its first call. Returns an exit status, which is 0 unless it had to be ended."""
        deadline, blocked_since = time.monotonic() + _START_SECONDS, dict[int, float]()
        while self._is_running() and not self._has_said(CALLING):
            now = time.monotonic()
            if self._has_said(ATTACHING):
                deadline = min(deadline, now + _ATTACH_SECONDS)
            blocked_since = {tid: blocked_since.get(tid, now) for tid in blocked_threads(self._pid)}
            is_held_up = now - min(blocked_since.values(), default=now) > _BLOCKED_SECONDS
            if (is_held_up or now > deadline) and self._end_unless_calling():
                os.write(self.errors, b"\nit did not attach in time\n")
                return HELD_UP if is_held_up else 1
        return 0

    def _end_unless_calling(self) -> bool:
        group = -self._process.pid
        _signal(group, signal.SIGSTOP)  # so that it begins no call between our look and its end
        time.sleep(_LOOK_SECONDS)
        if self._has_said(CALLING):
            _signal(group, signal.SIGCONT)
            return False
        stops = _stop_signals_sent_to(self._pid)
        if has_attached := self._has_said(ATTACHING):
            _signal(self._pid, signal.SIGCONT)  # which discards every pending stop signal
        _signal(group, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # it may be in such a wait itself
            self._process.wait(1)
        for stop in stops * has_attached:
            _signal(self._pid, stop)
        return True

    def watch_calls(self) -> None:
        """A call sleeps only for a lock that a stopped thread holds, and would never return."""
        asleep_since = math.inf
        while self._is_running():
            now, is_asleep = time.monotonic(), thread_states(self._pid).get(self._pid) == "S"
            asleep_since = min(asleep_since, now) if is_asleep else math.inf
            if now > asleep_since + _CALL_SECONDS:
                _signal(self._pid, UNWIND)
                asleep_since = math.inf
        # Killed, or crashed, perhaps behind a shell. It may have left a SIGSTOP behind.
        if self._process.returncode not in (0, 1) and self._has_said(ATTACHING):
            _signal(self._pid, signal.SIGCONT)


def _text_of(descriptor: int) -> str:
    return os.pread(descriptor, 1 << 20, 0).decode(errors="replace")


def main(pid: int, commands: str) -> int:
    # gdb inherits this. A scheduler or systemd signals every process that we have started.
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGCHLD})
    with tempfile.NamedTemporaryFile("w", suffix=".gdb") as file:
        file.write(commands)
        file.flush()
        deadline = time.monotonic() + 1
        while awaited_of(pid):
            if time.monotonic() > deadline:
                return HELD_UP
            time.sleep(_LOOK_SECONDS)
        gdb = _Gdb(pid, file.name)
        if not (status := gdb.watch_attaching()):
            gdb.watch_calls()
    sys.stdout.write(_text_of(gdb.output))
    sys.stderr.write(_text_of(gdb.errors))
    return status


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2]))
