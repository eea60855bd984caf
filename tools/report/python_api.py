"""`kinestream.read` and `kinestream.report`."""

import io
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console

from ...sources.store.recording import StoreRecording
from ...stream.config.selection import selection_of
from ...stream.config.settings import Config
from ...stream.model.batch import Batch
from ...stream.recording.excerpts import batches_of
from ...stream.recording.selection import choose
from ..inputs import open_store, study
from .documents import ReportDocument, listed_steps, report_of
from .notebook import html_of
from .printing import print_parts, report_parts


class Report(dict[str, Any]):
    """What `kinestream report --json` prints. In a notebook it shows as tables."""

    def __init__(self, document: ReportDocument, top: int) -> None:
        super().__init__(msgspec.to_builtins(document, enc_hook=listed_steps))
        self._document, self._top = document, top

    def __str__(self) -> str:
        text = io.StringIO()
        parts = report_parts(self._document, self._top)
        print_parts(parts, self._document.simulated, Console(file=text, width=160))
        return text.getvalue()

    def _repr_html_(self) -> str:
        return html_of(report_parts(self._document, self._top), self._document.simulated)

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        printer.text(str(self))


def report(path: str | os.PathLike[str], *, top: int = 10, **selection: Any) -> Report:
    """Where the time went in a trace file or a folder.

    `start`, `end`, `steps`, `job`, `rank`, `run`, `span` and `where` select a part, as flags do.
    """
    chosen = selection_of(selection)
    # On a thread of its own, since the caller may be in an event loop, as a notebook is.
    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(study, Config(), [Path(path)], chosen).result()
    return Report(report_of(found, top), top)


def read(path: str | os.PathLike[str], **selection: Any) -> Iterator[Batch]:
    """The exact activities that are left in a file or a folder. It selects as `report` does."""
    chosen = selection_of(selection)
    with ExitStack() as stack:
        with ThreadPoolExecutor(1) as thread:
            store = thread.submit(stack.enter_context, open_store(Config(), [Path(path)])).result()
        recording = StoreRecording(store)
        yield from batches_of(recording, choose(recording, chosen))
