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
from typing import Any

from .hooks import call_first, encode

_LONGEST_PATH, _LONGEST_FUNCTION, _MOST_CAUSES = 350, 100, 8
_RECENT_NS, _NOTHING = 5 * 10**9, (0, "", "")
_CATCHERS = ("multiprocessing.process", "_bootstrap"), ("torch.multiprocessing.spawn", "_wrap")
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


def _described(error: BaseException) -> tuple[int, str, str]:
    """With the time, and with nothing that would keep its frames alive."""
    told = _unwrapped(error)
    frames = _frames(told.__traceback__) or _frames(error.__traceback__)
    return time.time_ns(), _message(told), _line(frames)


def _ends_a_worker(error: BaseException) -> bool:
    """A traceback begins at the frame that has caught it."""
    frame = error.__traceback__.tb_frame if error.__traceback__ else None
    return (
        frame is not None and (frame.f_globals.get("__name__"), frame.f_code.co_name) in _CATCHERS
    )


class _Watch:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library, self._failed_pid = library, 0
        self._printed = _NOTHING

    def _tell(self, how: str, at_ns: int, message: str, line: str) -> None:
        if self._failed_pid != os.getpid():
            self._failed_pid = os.getpid() if how != "printed" else 0
            self._library.ks_set_fact(b"failure.exception", encode(message))
            self._library.ks_set_fact(b"failure.line", encode(line))
            self._library.ks_set_fact(b"failure", encode(f"{at_ns} {how}"))

    def _just_printed(self) -> tuple[int, str, str] | None:
        return self._printed if self._printed[0] > time.time_ns() - _RECENT_NS else None

    def at_shutdown(self) -> None:
        """Python keeps the exception that nothing has caught. So do a debugger and pytest."""
        with contextlib.suppress(Exception):
            trace, error = getattr(sys, "last_traceback", None), getattr(sys, "last_value", None)
            if error is not None and trace and trace.tb_frame.f_back is None:
                if not hasattr(sys, "ps1"):
                    self._tell("uncaught", *_described(error))
            elif printed := self._just_printed():  # as Hydra does, before it exits with 1
                self._tell("printed", *printed)

    def on_format(
        self, _self: object, _type: object = None, error: Any = None, *_: object, **more: object
    ) -> None:
        """The `traceback` module and `logging` come through here, and again for each cause."""
        with contextlib.suppress(Exception):
            is_main = threading.current_thread() is threading.main_thread()
            if (
                is_main
                and error is sys.exc_info()[1]
                and error is not None
                and not more.get("_seen")
            ):
                self._printed = _described(error)
                if _ends_a_worker(error):
                    self._tell("uncaught", *self._printed)

    def on_exit(self, status: int = 0, *_: object, **__: object) -> None:
        with contextlib.suppress(Exception):
            if status & 255:
                self._tell(
                    f"exit {status & 255}", *self._just_printed() or (time.time_ns(), "", "")
                )


def watch(library: ctypes.CDLL) -> None:
    """`sys.exit` stays as it is, since the job may have taken it by name and may pickle it."""
    own = _Watch(library)
    atexit.register(own.at_shutdown)
    # Sooner, since Python first waits for its threads, and one of those may never end.
    with contextlib.suppress(AttributeError, RuntimeError):
        threading._register_atexit(own.at_shutdown)  # type: ignore[attr-defined]
    call_first(traceback.TracebackException, "__init__", own.on_format)
    call_first(os, "_exit", own.on_exit)
