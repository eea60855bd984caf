"""`kinestream run --attach`: becomes the job, whose processes then join a running agent."""

import contextlib
import errno
import os
import shutil
import signal
import socket
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ...stream.config.settings import PAUSED, Config, url_served_with
from ...stream.model.errors import KinestreamError, describe
from ...stream.runtime.observers import say
from .launcher import CommandError, check_command, job_environment

_SETTINGS_START = struct.Struct("<12xI")  # a frame's head, then the mask. See native/wire.h
_ANSWER_SECONDS = 0.5


def _mask_of_agent(connection: socket.socket, otherwise: int) -> int:
    """So that a pause or a budget holds from the job's first op."""
    connection.settimeout(_ANSWER_SECONDS)
    with contextlib.suppress(OSError, struct.error):
        return int(*_SETTINGS_START.unpack(connection.recv(_SETTINGS_START.size)))
    return otherwise


def become_job(
    config: Config, path: Path, command: Sequence[str], has_other_flags: bool, may_join_later: bool
) -> NoReturn:
    check_command(command[0])
    url = os.environ.get("KINESTREAM_URL")  # as where the agent's host name is not ours
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(5)
            probe.connect(str(path.absolute()))
            mask = _mask_of_agent(probe, config.collection.mask)
        url = url or url_served_with(path)
    except OSError as error:
        # With no error number, the path is one that a socket can never have.
        if not may_join_later or not (error.errno or isinstance(error, TimeoutError)):
            reason = f"{describe(error)}; is `kinestream serve --socket {path}` running?"
            raise KinestreamError(f"cannot attach to {path}: {reason}") from None
        say(f"no agent at {path} yet ({describe(error)}); the job starts, and joins when there is")
        mask = PAUSED.mask  # no budget would hold its cost until then
    if has_other_flags:
        own = "--job, --span and --step"
        say(f"warning: with --attach, the running agent's options apply, and of these only {own}")
    environment = job_environment(config, str(path.absolute()), mask, url)
    environment["KINESTREAM_LAUNCH"] = f"{Path(command[0]).name[:32]}-{os.urandom(3).hex()}"
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python has set to be ignored
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise CommandError(command[0], describe(error), 126) from None
    os.execve("/bin/sh", ["sh", shutil.which(command[0]) or "", *command[1:]], environment)
