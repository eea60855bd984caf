"""Reads trace files for a command, with a progress bar if that takes a while."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from ..sources.files.loaded_trace import LoadedTrace
from ..sources.files.loader import Loader
from ..sources.files.trace_file import size_of
from ..stream.runtime.observers import say

_BAR_AFTER_SECONDS = 2
_LINE_EVERY_SECONDS = 10  # in a log, where a bar cannot be redrawn


@contextlib.contextmanager
def _progress(total_bytes: int) -> Iterator[Callable[[int], None]]:
    bar = Progress(console=Console(stderr=True, force_jupyter=False), redirect_stdout=False)
    task_id = bar.add_task("kinestream: reading", total=total_bytes)
    (task,), line_due_s = bar.tasks, _BAR_AFTER_SECONDS

    def advance(size: int) -> None:
        nonlocal line_due_s
        bar.advance(task_id, size)
        if (task.elapsed or 0) < line_due_s:
            return
        line_due_s += _LINE_EVERY_SECONDS
        if bar.console.is_interactive:
            bar.start()
        else:
            say(f"reading: {task.percentage:.0f}%")

    try:
        yield advance
    finally:
        bar.live.stop()


@contextlib.contextmanager
def open_recordings(
    files: dict[Path, bool],
    warn: Callable[[str], None],
    reserve_mb: float | None,
    for_answers: bool = False,
) -> Iterator[list[LoadedTrace]]:
    with contextlib.ExitStack() as stack:
        with _progress(sum(map(size_of, files))) as advance:
            loader = Loader(warn, advance, reserve_mb, for_answers)
            stack.callback(loader.spool.close)
            recordings = loader.load(files)
        yield recordings
