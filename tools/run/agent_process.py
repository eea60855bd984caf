"""The agent as a child of `run`, which starts another if it dies."""

import contextlib
import math
import os
import signal
import socket
import time
import traceback
from pathlib import Path

from ...stream.config.settings import ONE_BLAS_THREAD, Config
from ...stream.config.trace_ids import TraceIds
from ...stream.model.errors import KinestreamError
from ...stream.runtime.observers import say
from ..agent.endpoints import PrivateSockets
from ..agent.frozen import has_exited, leave
from .signals import AWAITED, ENDING, FORWARDED, stop_with

MAX_RESTARTS = 5
DRAIN_SECONDS, LONGEST_DRAIN_SECONDS = 60.0, 300.0
POLL_SECONDS = 0.2
TOO_LATE = "warning: the agent did not finish in time; the run is unfinished in its files"


class Drain:
    """How long an agent may take once its job has ended: longer while it works off a backlog."""

    def __init__(self, progress_marker: Path, linger_s: float) -> None:
        self._marker, self._linger_s, self._touched_ns = progress_marker, linger_s, 0
        self._began_s = self._progress_s = time.monotonic()

    def is_overdue(self) -> bool:
        with contextlib.suppress(OSError):
            if (touched_ns := self._marker.stat().st_mtime_ns) != self._touched_ns:
                self._touched_ns, self._progress_s = touched_ns, time.monotonic()
        due_s = min(self._progress_s + DRAIN_SECONDS, self._began_s + LONGEST_DRAIN_SECONDS)
        return time.monotonic() > due_s + self._linger_s


class AgentProcess:
    """A forked agent. It learns of the job's end through a pipe, whose closing it also sees."""

    def __init__(
        self,
        config: Config,
        port: socket.socket,
        sockets: PrivateSockets,
        job_pid: int,
        started_ns: int,
    ) -> None:
        self._config, self._port, self._sockets, self._job_pid = config, port, sockets, job_pid
        self._ids = TraceIds().ids()  # here, so that a restart keeps them
        self._starts, self._started_ns = 0, started_ns
        self._has_told_of_signal = False
        self._start()

    def _start(self) -> None:
        news, self._lifeline = os.pipe()
        self._starts += 1
        self.pid: int | None = os.fork()
        if self.pid == 0:
            status = 1
            try:
                self._become_agent(news)
                status = 0
            except KinestreamError as error:
                say(f"error: {error}")
                status = 0  # starting again would not help
            except BaseException:
                traceback.print_exc()
            finally:
                self._port.close()
                leave(status)
        os.close(news)

    def _become_agent(self, news: int) -> None:
        earlier_ns = (self._started_ns, time.time_ns()) if self._starts > 1 else None
        os.close(self._lifeline)
        os.setsid()  # Ctrl-C is for the job; the agent ends when the job has
        while signal.sigtimedwait(FORWARDED, 0):
            pass
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(2, 1)  # stdout is the job's alone
        os.environ.update(ONE_BLAS_THREAD)
        from ..agent.job_agent import serve_job

        serve_job(
            self._config, self._port, self._sockets, self._ids, news, self._job_pid, earlier_ns
        )

    def _reap(self) -> int | None:
        assert self.pid is not None
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        if pid:
            self.pid = None
            os.close(self._lifeline)
        return os.waitstatus_to_exitcode(status) if pid else None

    def _restart(self, status: int) -> bool:
        if restarts := bool(status) and self._starts <= MAX_RESTARTS:
            say(f"warning: the agent died with status {status}; starting another")
            self._start()
        return restarts

    def restart_if_dead(self) -> None:
        if self.pid is not None and (status := self._reap()) is not None:
            if not self._restart(status):
                say("warning: the agent has ended; the job goes on unprofiled")
                self._port.close()
                self._sockets.close()

    def tell_of_signal(self, number: int) -> None:
        """Only of the first, so that an agent which reads nothing cannot fill the pipe."""
        if self.pid is not None and not self._has_told_of_signal:
            self._has_told_of_signal = True
            with contextlib.suppress(OSError):
                os.write(self._lifeline, b"signal %d %d " % (number, time.time_ns()))

    def finish(self, job_status: int, interrupted: bool) -> None:
        """If it dies meanwhile, another finishes its files and sums up the run."""
        while self.pid is not None:
            with contextlib.suppress(OSError):
                os.write(self._lifeline, b"%d %d" % (job_status, interrupted))
            self._restart(self._wait(self.pid))

    def _wait(self, pid: int) -> int:
        os.kill(pid, signal.SIGCONT)
        drain, stuck_at = Drain(self._sockets.progress_marker, self._config.linger), math.inf
        while True:
            if has_left := has_exited(pid):  # its other threads take a moment more
                stuck_at = min(stuck_at, time.monotonic() + 1)
            if (status := self._reap()) is not None:
                return status
            if time.monotonic() > stuck_at or drain.is_overdue():
                if not has_left:
                    say(TOO_LATE)
                os.kill(pid, signal.SIGKILL)  # and no wait for it, which could last until a thaw
                self.pid = None
                return 0
            if (received := signal.sigtimedwait(AWAITED, POLL_SECONDS)) is None:
                continue
            if received.si_signo in ENDING:
                os.kill(pid, signal.SIGTERM)
            elif received.si_signo == signal.SIGTSTP:
                stop_with(received.si_signo)
