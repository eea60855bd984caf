"""Makes another Python process run a script, the next time that its main thread runs Python."""

import os
import shutil
import subprocess
from pathlib import Path

from ....stream.model.errors import KinestreamError, describe
from .candidates import Candidate

_REMOTE_EXEC_MINOR = 14
_SECONDS = 60
_MARK = "kinestream: scheduled"
# An exception here would be raised in the job's own code. It runs in __main__, and binds no name.
_RUN_SCRIPT = """
try:
    exec(__import__('pathlib').Path({!a}).read_bytes(), {{}})
except BaseException:
    pass
\0"""


class NotLoadedError(KinestreamError):
    """Its text ends a sentence, and has the fix."""


def check_means(candidate: Candidate) -> None:
    if candidate.minor < _REMOTE_EXEC_MINOR and not shutil.which("gdb"):
        raise NotLoadedError(f"Python 3.{candidate.minor} needs gdb for that; install gdb")


def minds_a_missing_script(candidate: Candidate) -> bool:
    """It would print an error, so a script that it has yet to run has to outlive us."""
    return candidate.minor >= _REMOTE_EXEC_MINOR


def schedule(candidate: Candidate, script: Path) -> None:
    """Blocks. The process is stopped only by gdb, and only for a moment."""
    if candidate.minor >= _REMOTE_EXEC_MINOR:
        _through_python(candidate, script)
    else:
        _through_gdb(candidate, script)


def _through_python(candidate: Candidate, script: Path) -> None:
    """Only the same version can do it, so the job's own interpreter does, as the job's user."""
    folder = Path(f"/proc/{candidate.pid}")
    code = f"import sys; sys.remote_exec({candidate.pid}, {str(script)!a}); print({_MARK!r})"
    owner = folder.stat()
    user = {} if owner.st_uid == os.geteuid() else {"user": owner.st_uid, "group": owner.st_gid}
    _run([os.readlink(folder / "exe"), "-I", "-S", "-c", code], user, "sys.remote_exec")


def _through_gdb(candidate: Candidate, script: Path) -> None:
    """It calls nothing that needs the GIL or malloc's lock, either of which the thread may hold."""
    code = _RUN_SCRIPT.format(str(script)).encode()
    words = [int.from_bytes(code[at : at + 8], "little") for at in range(0, len(code), 8)]
    commands = [
        "set debuginfod enabled off",
        "set auto-solib-add off",  # reading all of PyTorch's symbols would stop the job for long
        "set auto-load off",
        "set unwindonsignal on",
        "handle all nostop noprint pass",
        "handle SIGINT nostop noprint pass",  # which `all` leaves out
        f"attach {candidate.pid}",
        "set language c",
        r"sharedlibrary libc\.so\|libc-\|libpython",
        "set $run = (long)&PyRun_SimpleString",
        "set $add = (int (*)(long, long))&Py_AddPendingCall",
        "set $map = (long (*)(long, long, int, int, int, long))&mmap",
        f"set $code = $map(0, {len(code) + 8}, 3, 34, -1, 0)",  # private, to read and write
        *(f"set ((unsigned long *)$code)[{at}] = {word}" for at, word in enumerate(words)),
        "if $add($run, $code) == 0",
        rf"echo {_MARK}\n",
        "end",
    ]
    # From a file, gdb stops at the first command that fails, and then detaches.
    (file := script.with_suffix(".gdb")).write_text("\n".join(commands) + "\n")
    try:
        _run(["gdb", "--nx", "--batch", "--readnever", "--command", str(file)], {}, "gdb")
    finally:
        file.unlink()


def _run(command: list[str], user: dict[str, int], name: str) -> None:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_SECONDS,
            start_new_session=True,  # Ctrl-C must not cut gdb off inside the job
            cwd="/",
            user=user.get("user"),
            group=user.get("group"),
            extra_groups=[] if user else None,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NotLoadedError(f"{name} failed: {describe(error)}") from None
    if _MARK not in done.stdout:
        said = (done.stderr.strip().splitlines() or ["it gave no reason"])[-1][:300].rstrip(".")
        raise NotLoadedError(f"{name} failed: {said}; start the job with `kinestream run` instead")
