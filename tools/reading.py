"""Reads trace files for a command, with a progress bar if that takes a while."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from tqdm import tqdm

from ..sources.files.loaded_trace import LoadedTrace
from ..sources.files.loader import Loader

_PROGRESS_AFTER_SECONDS = 2


@contextlib.contextmanager
def open_recordings(
    files: dict[Path, bool],
    warn: Callable[[str], None],
    reserve_mb: float | None,
    for_answers: bool = False,
) -> Iterator[list[LoadedTrace]]:
    bar = tqdm(
        desc="kinestream: reading",
        total=sum(path.stat().st_size for path in files),
        unit="B",
        unit_scale=True,
        delay=_PROGRESS_AFTER_SECONDS,
        # In a log, a bar that redraws ten times a second is only noise.
        mininterval=0.2 if os.isatty(2) else 10,
    )
    loader = Loader(warn, bar.update, reserve_mb, for_answers)
    with contextlib.closing(loader.spool):
        with bar:
            recordings = loader.load(files)
        yield recordings
