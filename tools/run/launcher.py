"""`kinestream run`: a thin parent that starts the job and the agent side by side.

Whatever happens to the agent, the job runs on and its status is returned.
"""

import contextlib
import errno
import os
import resource
import shutil
import signal
import socket
import subprocess
import time
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...sources.collector.injection import job_variables
from ...stream.config.settings import ONE_BLAS_THREAD, Config
from ...stream.config.trace_ids import TraceIds
from ...stream.model.errors import KinestreamError, describe
from ...stream.runtime.observers import say
from ..agent.endpoints import PrivateSockets, announcement, prepare
from ..agent.plugins import check_in_a_child
from .signal_origin import SignalOrigin

MAX_RESTARTS = 5
DRAIN_SECONDS = 60.0
_FORWARDED = frozenset(
    {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGALRM, signal.SIGXCPU}
    | {signal.SIGUSR1, signal.SIGUSR2, signal.SIGABRT}
)
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_AWAITED = _FORWARDED | {signal.SIGCHLD}


class CommandError(KinestreamError):
    """The job could not be started. `status` is what a shell would return."""

    def __init__(self, command: str, reason: str, status: int) -> None:
        super().__init__(f"cannot run {command}: {reason}")
        self.status = status


class _AgentProcess:
    """A forked agent. It learns of the job's end through a pipe, whose closing it also sees."""

    def __init__(
        self, config: Config, port: socket.socket, sockets: PrivateSockets, job_pid: int
    ) -> None:
        self._config, self._port, self._sockets, self._job_pid = config, port, sockets, job_pid
        self._ids = TraceIds().ids()  # here, so that a restart keeps them
        self._starts = 0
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
                os._exit(status)
        os.close(news)

    def _become_agent(self, news: int) -> None:
        os.close(self._lifeline)
        os.setsid()  # Ctrl-C is for the job; the agent ends when the job has
        while signal.sigtimedwait(_FORWARDED, 0):
            pass
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(2, 1)  # stdout is the job's alone
        os.environ.update(ONE_BLAS_THREAD)
        from ..agent.job_agent import serve_job

        serve_job(self._config, self._port, self._sockets, self._ids, news, self._job_pid)

    def _reap(self) -> int | None:
        assert self.pid is not None
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        if pid:
            self.pid = None
            os.close(self._lifeline)
        return os.waitstatus_to_exitcode(status) if pid else None

    def restart_if_dead(self) -> None:
        if self.pid is None or (status := self._reap()) is None:
            return
        if status and self._starts <= MAX_RESTARTS:
            say(f"warning: the agent died with status {status}; starting another")
            self._start()
        else:
            say("warning: the agent has ended; the job goes on unprofiled")
            self._port.close()
            self._sockets.close()

    def finish(self, job_status: int, interrupted: bool) -> None:
        if self.pid is None:
            return
        with contextlib.suppress(OSError):
            os.write(self._lifeline, b"%d %d" % (job_status, interrupted))
        os.kill(self.pid, signal.SIGCONT)
        deadline = time.monotonic() + DRAIN_SECONDS + self._config.linger
        while self._reap() is None:
            received = signal.sigtimedwait(_AWAITED, max(deadline - time.monotonic(), 0.1))
            if received is None:
                say("warning: the agent did not finish in time")
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)
                return
            if received.si_signo in _ENDING:
                os.kill(self.pid, signal.SIGTERM)


def check_command(command: str) -> None:
    if shutil.which(command) is None:
        if os.sep in command and os.path.exists(command):
            raise CommandError(command, "it is not executable", 126)
        raise CommandError(command, "command not found", 127)


def job_environment(config: Config, path: str) -> dict[str, str]:
    environment = dict(os.environ)
    # Python sets LC_CTYPE for itself when the locale is C, and the job should not inherit that.
    with contextlib.suppress(OSError):
        if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
            environment.pop("LC_CTYPE", None)
    if config.job:
        environment["KINESTREAM_JOB"] = config.job
    return environment | job_variables(
        environment, path, config.collection, lambda text: say(f"warning: {text}")
    )


def _start_job(
    command: Sequence[str], environment: dict[str, str], mask: Iterable[int]
) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            command,
            env=environment,
            close_fds=False,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask),
        )
    except OSError as error:
        if error.errno == errno.ENOEXEC and command[0] != "/bin/sh":  # a script with no "#!"
            return _start_job(
                ["/bin/sh", shutil.which(command[0]) or "", *command[1:]], environment, mask
            )
        raise CommandError(command[0], describe(error), 126) from None


def run_job(config: Config, command: Sequence[str]) -> int:
    """Return the job's exit status, or die of the signal that it died of."""
    check_command(command[0])
    check_in_a_child(config)
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(prepare(config))
        sockets = stack.enter_context(contextlib.closing(PrivateSockets()))
        environment = job_environment(config, sockets.collectors.getsockname())
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no status can be had
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        origin = stack.enter_context(contextlib.closing(SignalOrigin()))
        say(announcement(port, config))
        job = _start_job(command, environment, mask)
        agent, interrupted = _AgentProcess(config, port, sockets, job.pid), False
        while job.poll() is None:
            received = signal.sigwaitinfo(_AWAITED)
            interrupted |= received.si_signo in _ENDING
            if received.si_signo != signal.SIGCHLD:
                if not (origin.went_to_group(received) and os.getpgid(job.pid) == os.getpgrp()):
                    job.send_signal(received.si_signo)
            elif job.poll() is None:
                agent.restart_if_dead()
        # The signal that ended the job may have reached us too, and is not a second request.
        while signal.sigtimedwait(_ENDING, 0):
            interrupted = True
        agent.finish(job.returncode, interrupted)
    if job.returncode < 0:
        die_of(-job.returncode)
    return job.returncode


def die_of(number: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core of ours would replace the job's
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    os.kill(os.getpid(), number)
    os._exit(128 + number)  # as process 1 of a container, which its own signals cannot kill
