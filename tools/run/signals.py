"""Makes signals reach the job, and stop or end `run`, as if `run` were not in between."""

import os
import resource
import signal
import subprocess
import time
from collections.abc import Callable

from ...sources.collector.procfs import stat_fields
from .signal_origin import SignalOrigin

FORWARDED = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}
_STOPPING = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
# A later stop has another cause, such as a debugger, which would continue only the job.
STOP_SECONDS = 3.0
ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
AWAITED = FORWARDED | {signal.SIGCHLD}


def stop_with(number: int) -> None:
    """Stop as this signal would have stopped us, and return once we are continued."""
    if signal.SIGCONT not in signal.sigpending():
        os.kill(os.getpid(), number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
        signal.pthread_sigmask(signal.SIG_BLOCK, {number})


def forward_signals(
    job: subprocess.Popen[bytes],
    on_child: Callable[[], None],
    on_ending: Callable[[int], None],
    origin: SignalOrigin,
) -> bool:
    """Until the job ends. Returns whether a signal has asked it to.

    `on_child` is called when another of our children may have ended, and `on_ending` with
    each signal that asks the job to end.
    """
    interrupted, stop_request, stop_until = False, None, 0.0
    while job.poll() is None:
        received = signal.sigwaitinfo(AWAITED)
        number = received.si_signo
        if number == signal.SIGCHLD:
            if job.poll() is None:
                on_child()
        elif received.si_pid != os.getpid():  # as SIGPIPE is, after a write of our own
            if number in ENDING:
                interrupted = True
                on_ending(number)
            if number in (*_STOPPING, signal.SIGCONT):
                stop_request = number if number in _STOPPING else None
                stop_until = time.monotonic() + STOP_SECONDS
            if not (origin.went_to_group(received) and os.getpgid(job.pid) == os.getpgrp()):
                job.send_signal(number)
        # The shell must see the job's stop as ours. The job may take its time, or not stop at all.
        if stop_request and time.monotonic() < stop_until and stat_fields(job.pid)[:1] == [b"T"]:
            stop_with(stop_request)
            stop_request = None
    return interrupted


def die_of(number: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core of ours would replace the job's
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    os.kill(os.getpid(), number)
    os._exit(128 + number)  # as process 1 of a container, which its own signals cannot kill
