"""Makes another Python process run a script, the next time that its main thread runs Python."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import trio

from ....stream.model.errors import KinestreamError, describe
from . import keeper
from .candidates import Candidate

_REMOTE_EXEC_MINOR = 14
_SECONDS = 60
_MOST_TRIES, _LOOK_SECONDS, _RETRY_SECONDS = 10, 0.1, 1.0
_MARK = "kinestream: scheduled"
_USE_RUN = "start the job with `kinestream run` instead"
# An exception here would be raised in the job's own code. It runs in __main__, and binds no name.
_RUN_SCRIPT = """
try:
    exec(__import__('pathlib').Path({!a}).read_bytes(), {{}})
except BaseException:
    pass
"""
# Under Yama, it has to name the ancestor of its debugger.
_THROWAWAY = """
import os, select
try:
    import ctypes
    ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(os.getppid()), 0, 0, 0)
except ImportError:
    pass
print(flush=True)
while not select.select([0], [], [], 0.01)[0]:
    pass
(lambda: None)()
"""


class NotLoadedError(KinestreamError):
    """Its text ends a sentence, and has the fix."""


class _HeldUpError(Exception):
    pass


def check_means(candidate: Candidate) -> None:
    if candidate.minor < _REMOTE_EXEC_MINOR and not shutil.which("gdb"):
        raise NotLoadedError(f"Python 3.{candidate.minor} needs gdb for that; install gdb")


def minds_a_missing_script(candidate: Candidate) -> bool:
    """It would print an error, so a script that it has yet to run has to outlive us."""
    return candidate.minor >= _REMOTE_EXEC_MINOR


class Scheduler:
    """Takes one process at a time. A process is stopped only by gdb, and only for a moment."""

    def __init__(self) -> None:
        self._one_at_a_time = trio.Lock()
        self._gdb_fault: str | None = None  # empty once it has worked

    async def schedule(
        self, candidate: Candidate, script: Path, wait_until: Callable[[str], None]
    ) -> None:
        """`wait_until` is told what it waits for. Cancelling leaves a running gdb to finish."""
        if candidate.minor >= _REMOTE_EXEC_MINOR:
            async with self._one_at_a_time:
                return await trio.to_thread.run_sync(_through_python, candidate, script)
        code = _RUN_SCRIPT.format(str(script))
        await self._check_gdb()
        for _ in range(_MOST_TRIES):
            while condition := _awaited_of(candidate):
                wait_until(condition)
                await trio.sleep(_LOOK_SECONDS)
            async with self._one_at_a_time:
                if not candidate.still_runs_python:
                    raise NotLoadedError("it has ended, or become another program")
                with contextlib.suppress(_HeldUpError):
                    return await trio.to_thread.run_sync(
                        _through_gdb, candidate.pid, code, abandon_on_cancel=True
                    )
            wait_until(_awaited_of(candidate) or "gdb has tried again")
            await trio.sleep(_RETRY_SECONDS)
        raise NotLoadedError(f"its threads are too often in uninterruptible waits; {_USE_RUN}")

    async def _check_gdb(self) -> None:
        async with self._one_at_a_time:
            while self._gdb_fault is None:
                with contextlib.suppress(_HeldUpError):
                    self._gdb_fault = await trio.to_thread.run_sync(
                        _try_gdb, abandon_on_cancel=True
                    )
        if self._gdb_fault:
            raise NotLoadedError(
                f"gdb was tried on a process of our own, and {self._gdb_fault}; "
                f"install gdb 14 or later, or {_USE_RUN}"
            )


def _awaited_of(candidate: Candidate) -> str:
    if not candidate.is_running:
        return ""
    # Between vfork and exec, a child runs in the memory of its parent, which waits for it.
    if (parent := candidate.forked_from) and keeper.blocked_threads(parent):
        return "its parent's uninterruptible wait has ended"
    return keeper.awaited_of(candidate.pid)


def _through_python(candidate: Candidate, script: Path) -> None:
    """Only the same version can do it, so the job's own interpreter does, as the job's user."""
    folder = Path(f"/proc/{candidate.pid}")
    code = f"import sys; sys.remote_exec({candidate.pid}, {str(script)!a}); print({_MARK!r})"
    try:
        owner = folder.stat()
        user = {"user": owner.st_uid, "group": owner.st_gid, "extra_groups": []}
        command = [os.readlink(folder / "exe"), "-I", "-S", "-c", code]
        done = _run(command, timeout=_SECONDS, **({} if owner.st_uid == os.geteuid() else user))
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NotLoadedError(f"sys.remote_exec failed: {describe(error)}") from None
    if fault := _fault_of(done):
        raise NotLoadedError(f"sys.remote_exec failed: {fault}; {_USE_RUN}")


def _through_gdb(pid: int, code: str) -> None:
    if fault := _run_gdb(pid, code):
        raise NotLoadedError(f"gdb failed: {fault}; {_USE_RUN}")


def _try_gdb() -> str:
    """What is wrong with it. One that does not know this CPU's registers corrupts what it calls."""
    pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = sys.executable, "-I", "-S", "-c", _THROWAWAY
    try:
        with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as child:
            try:
                assert child.stdout
                child.stdout.readline()
                if fault := _run_gdb(child.pid, f"print({_MARK!r})"):
                    return f"failed: {fault}"
                is_well = _MARK in child.communicate(timeout=_SECONDS)[0] and not child.returncode
                return "" if is_well else "that process did not go on as it should"
            finally:
                child.kill()
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"failed: {describe(error)}"


def _run_gdb(pid: int, code: str) -> str:
    """Returns why it has failed, if it has.

    It calls nothing that needs the GIL or malloc's lock, either of which a thread may hold.
    """
    text = code.encode() + b"\0"
    words = [int.from_bytes(text[at : at + 8], "little") for at in range(0, len(text), 8)]
    # From a file, gdb stops at the first command that fails, and then detaches.
    commands = [
        "set auto-solib-add off",  # reading all of PyTorch's symbols would stop the job for long
        "set auto-load off",
        "set unwindonsignal on",
        "handle all nostop noprint pass",
        "handle SIGINT nostop noprint pass",  # which `all` leaves out
        "set may-write-memory off",  # or it sets breakpoints, which would outlive it
        rf"echo {keeper.ATTACHING}\n",
        f"attach {pid}",
        # The other threads stay where they are, or gdb would have to stop them after each call.
        "set scheduler-locking on",
        f"handle {keeper.UNWIND.name} stop nopass",
        "set language c",
        r"sharedlibrary libc\.so\|libc-\|libpython",
        "set $run = (long)&PyRun_SimpleString",
        "set $add = (int (*)(long, long))&Py_AddPendingCall",
        "set $map = (long (*)(long, long, int, int, int, long))&mmap",
        rf"echo {keeper.CALLING}\n",
        "set may-write-memory on",
        f"set $code = $map(0, {len(text) + 8}, 3, 34, -1, 0)",  # private, to read and write
        *(f"set ((unsigned long *)$code)[{at}] = {word}" for at, word in enumerate(words)),
        "if $add($run, $code) == 0",
        rf"echo {_MARK}\n",
        "end\n",
    ]
    try:
        done = _run([sys.executable, "-I", "-S", keeper.__file__, str(pid), "\n".join(commands)])
    except OSError as error:
        return describe(error)
    if done.returncode == keeper.HELD_UP:
        raise _HeldUpError
    return _fault_of(done)


def _run(command: list[str], **options: Any) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        start_new_session=True,  # out of reach of Ctrl-C, a hang-up and our process group
        cwd="/",
        **options,
    )


def _fault_of(done: subprocess.CompletedProcess[str]) -> str:
    if _MARK in done.stdout:
        return ""
    return (done.stderr.strip().splitlines() or ["it gave no reason"])[-1][:300].rstrip(".")
