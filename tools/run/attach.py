"""`kinestream run --attach`: becomes the job, whose processes then join a running agent."""

import errno
import os
import shutil
import signal
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ...stream.config.settings import Config
from ...stream.model.errors import KinestreamError, describe
from ...stream.runtime.observers import say
from .launcher import CommandError, check_command, job_environment


def become_job(
    config: Config, path: Path, command: Sequence[str], has_other_flags: bool
) -> NoReturn:
    check_command(command[0])
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(5)
            probe.connect(str(path.absolute()))
    except OSError as error:
        reason = f"{describe(error)}; is `kinestream serve --socket {path}` running?"
        raise KinestreamError(f"cannot attach to {path}: {reason}") from None
    if has_other_flags:
        say("warning: with --attach, the running agent's options apply, and of these only --job")
    environment = job_environment(config, str(path.absolute()))
    environment["KINESTREAM_LAUNCH"] = f"{Path(command[0]).name[:32]}-{os.urandom(3).hex()}"
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python has set to be ignored
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise CommandError(command[0], describe(error), 126) from None
    os.execve("/bin/sh", ["sh", shutil.which(command[0]) or "", *command[1:]], environment)
