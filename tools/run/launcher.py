"""`kinestream run`: a thin parent that starts the job and the agent side by side.

Whatever happens to the agent, the job runs on and its status is returned.
"""

import contextlib
import errno
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...sources.collector.injection import job_variables
from ...stream.config.settings import Config
from ...stream.config.webhook import WEBHOOK_VARIABLE
from ...stream.model.errors import KinestreamError, describe
from ...stream.model.redaction import redact
from ...stream.runtime.observers import say
from ..agent.endpoints import PrivateSockets, announcement, prepare, url_of, with_usable_folders
from ..agent.plugins import check_in_a_child
from .agent_process import AgentProcess
from .signal_origin import SignalOrigin
from .signals import AWAITED, ENDING, die_of, forward_signals


class CommandError(KinestreamError):
    """The job could not be started. `status` is what a shell would return."""

    def __init__(self, command: str, reason: str, status: int) -> None:
        super().__init__(f"cannot run {redact(command)}: {reason}")
        self.status = status


def check_command(command: str) -> None:
    if shutil.which(command) is None:
        if os.sep in command and os.path.exists(command):
            raise CommandError(command, "it is not executable", 126)
        raise CommandError(command, "command not found", 127)


def job_environment(config: Config, path: str, mask: int, url: str | None) -> dict[str, str]:
    environment = dict(os.environ)
    environment.pop(WEBHOOK_VARIABLE, None)  # jobs print their environment, and trackers upload it
    # Python sets LC_CTYPE for itself when the locale is C, and the job should not inherit that.
    with contextlib.suppress(OSError):
        if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
            environment.pop("LC_CTYPE", None)
    environment |= config.for_the_job(url)
    return environment | job_variables(
        environment, path, mask, lambda text: say(f"warning: {text}")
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
            script = shutil.which(command[0]) or ""
            return _start_job(["/bin/sh", script, *command[1:]], environment, mask)
        raise CommandError(command[0], describe(error), 126) from None


def run_job(config: Config, command: Sequence[str]) -> int:
    """Return the job's exit status, or die of the signal that it died of."""
    check_command(command[0])
    check_in_a_child(config)
    config = with_usable_folders(config)
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(prepare(config))
        sockets = stack.enter_context(contextlib.closing(PrivateSockets()))
        path = sockets.collectors.getsockname()
        environment = job_environment(config, path, config.first_mask, url_of(port))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no status can be had
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, AWAITED)
        origin = stack.enter_context(contextlib.closing(SignalOrigin()))
        say(announcement(port, config))
        started_ns, job = time.time_ns(), _start_job(command, environment, mask)
        agent = AgentProcess(config, port, sockets, job.pid, started_ns)
        interrupted = forward_signals(job, agent.restart_if_dead, agent.tell_of_signal, origin)
        # The signal that ended the job may have reached us too, and is not a second request.
        while signal.sigtimedwait(ENDING, 0):
            interrupted = True
        agent.finish(job.returncode, interrupted)
    if job.returncode < 0:
        die_of(-job.returncode)
    return job.returncode
