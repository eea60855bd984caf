"""Tells by its stack that a thread waits for work."""

import re

from ....model.frames import frames_of
from ...stacks.recent_stacks import is_in_event_loop

_TAKES_WORK = re.compile(
    r"(^|/)(queues?\.py get|socket\.py accept|(zmq/.*|connection\.py) (accept|poll|recv\w*))$"
)


def takes_work(stack: str) -> bool:
    """From a queue, a socket or a pipe."""
    return any(
        _TAKES_WORK.search(f"{frame.file} {frame.function.rpartition('.')[2]}")
        for frame in frames_of(stack)
    )


def is_idle_server(stack: str) -> bool:
    files = [frame.file for frame in frames_of(stack)]
    awaits_a_child = any(file.endswith("subprocess.py") for file in files)
    is_in_a_pool = files[-1].endswith("futures/thread.py")
    return takes_work(stack) or is_in_a_pool or (is_in_event_loop(stack) and not awaits_a_child)
