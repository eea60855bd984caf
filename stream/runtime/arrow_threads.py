"""Runs work that uses pyarrow on a thread, which a cancellation leaves behind.

Python's teardown ends such a thread when it next wants the GIL. Inside Arrow's C++, that aborts
the process.
"""

import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import trio

T = TypeVar("T")
_at_work: set[int] = set()


async def on_arrow_thread(
    work: Callable[..., T], *arguments: object, limiter: "trio.CapacityLimiter | None" = None
) -> T:
    import trio  # not at the top, since `run` starts its job without it

    def run() -> T:
        _at_work.add(threading.get_ident())
        try:
            trio.from_thread.check_cancelled()  # if so, the process may be ending already
            return work(*arguments)
        finally:
            _at_work.remove(threading.get_ident())

    return await trio.to_thread.run_sync(run, abandon_on_cancel=True, limiter=limiter)


def skip_teardown_if_at_work(status: int) -> None:
    """For the last exit handler. It cannot wait instead, since a disk may never answer."""
    if _at_work:
        try:
            sys.stdout.flush()
        finally:
            os._exit(status)
