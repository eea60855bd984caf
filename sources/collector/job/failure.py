"""Tells the agent of the exception that ends this process, with no handler and no output."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import sys
import threading
import time
import traceback
from types import TracebackType

from .hooks import call_first, encode

_LONGEST_PATH, _LONGEST_FUNCTION, _MOST_CAUSES = 350, 100, 8
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def _is_users(file: str) -> bool:
    is_ours = file.startswith(os.path.dirname(__file__))
    return not (is_ours or "-packages/" in file or file.startswith((_STANDARD_LIBRARY, "<")))


def _frames(trace: TracebackType | None) -> list[tuple[str, int, str]]:
    walked = traceback.walk_tb(trace)
    return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walked]


def _line(frames: list[tuple[str, int, str]]) -> str:
    """The innermost of the user's own, or else the innermost."""
    for file, line, function in ([own for own in frames if _is_users(own[0])] or frames)[-1:]:
        return f"{file[-_LONGEST_PATH:]}({line}): {function[:_LONGEST_FUNCTION]}"
    return ""


def _unwrapped(error: BaseException) -> BaseException:
    """A library that raises one from another, as a pipeline's stage does, says less than that."""
    for _ in range(_MOST_CAUSES):
        frames = _frames(error.__traceback__)
        if error.__cause__ is None or (frames and _is_users(frames[-1][0])):
            break
        error = error.__cause__
    return error


def _message(error: BaseException) -> str:
    """A DataLoader gives its worker's traceback, and the message comes last in that."""
    try:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    except Exception:
        lines = []
    quotes_a_traceback = any("Traceback (most recent call last)" in line for line in lines)
    return ": ".join([type(error).__name__, *lines[:1]]) + "".join(
        f" {line}" for line in lines[1:][-1:] if quotes_a_traceback
    )


class _Watch:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library, self._failed_pid = library, 0

    def _tell(self, how: str, error: BaseException | None, line: str = "") -> None:
        if error is not None:
            told = _unwrapped(error)
            line = _line(_frames(told.__traceback__) or _frames(error.__traceback__))
        self._library.ks_set_fact(b"failure.exception", encode(_message(told) if error else ""))
        self._library.ks_set_fact(b"failure.line", encode(line))
        self._library.ks_set_fact(b"failure", encode(f"{time.time_ns()} {how}"))

    def _tell_uncaught(self, error: BaseException | None) -> None:
        if error is not None and self._failed_pid != os.getpid():
            self._failed_pid = os.getpid()
            self._tell("uncaught", error)

    def at_shutdown(self) -> None:
        """Python keeps the exception that it has printed. So do a debugger and pytest."""
        with contextlib.suppress(Exception):
            trace = getattr(sys, "last_traceback", None)
            if trace and trace.tb_frame.f_back is None and not hasattr(sys, "ps1"):
                self._tell_uncaught(sys.last_value)

    def on_print(self, *_: object, **__: object) -> None:
        """multiprocessing catches what ends a worker, and prints it."""
        with contextlib.suppress(Exception):
            caller = sys._getframe(2)
            if caller.f_globals.get("__name__") == "multiprocessing.process":
                self._tell_uncaught(sys.exc_info()[1])

    def on_exit(self, status: object = None, /, **_: object) -> None:
        """Hydra and `torch.multiprocessing.spawn` exit while they handle the exception."""
        with contextlib.suppress(Exception):
            error, caller = sys.exc_info()[1], sys._getframe(2)
            if self._failed_pid == os.getpid():
                return
            if status is None or status == 0:
                self._library.ks_set_fact(b"failure", b"")
            elif not caller.f_globals.get("__name__", "").startswith("multiprocessing."):
                stack = traceback.walk_stack(caller)
                frames = [(own.f_code.co_filename, at, own.f_code.co_name) for own, at in stack]
                how = f"exit {status & 255 if isinstance(status, int) else 1}"
                self._tell(
                    how, None if isinstance(error, SystemExit) else error, _line(frames[::-1])
                )


def watch(library: ctypes.CDLL) -> None:
    own = _Watch(library)
    atexit.register(own.at_shutdown)
    # Sooner, since Python first waits for its threads, and one of those may never end.
    with contextlib.suppress(AttributeError, RuntimeError):
        threading._register_atexit(own.at_shutdown)  # type: ignore[attr-defined]
    call_first(traceback, "print_exc", own.on_print)
    call_first(sys, "exit", own.on_exit)
    call_first(os, "_exit", own.on_exit)
