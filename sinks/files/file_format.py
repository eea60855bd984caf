"""What rolling and retention need from a file format."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ...stream.model.incident import Incident
from ...stream.model.losses import Loss
from ...stream.model.process import Process
from ...stream.model.rows import Rows

PART = ".part"  # after the suffix, while a file is being written


class WindowFile(Protocol):
    """One process's file in one window. Its methods raise OSError, and can then be tried again."""

    process: Process
    activities: int
    data_bytes: int  # before compression
    disk_bytes: int

    def write(self, rows: Rows) -> None: ...
    def write_losses(self, losses: tuple[Loss, ...], at_ns: int) -> None: ...
    def write_note(self, text: str, at_ns: int, args: Mapping[str, Any]) -> None: ...
    def write_incident(self, incident: Incident) -> None: ...
    def is_in_place(self) -> bool: ...
    def is_outdated(self) -> bool: ...  # its process has since got another rank or job
    def finish(self) -> Path: ...
    def abandon(self) -> None: ...


class FileFormat(NamedTuple):
    suffix: str
    longest_span_ns: int  # from a file's base time
    create: Callable[[Path, Process, int], WindowFile]  # in a window's folder, with a base time
    may_expire: Callable[[Path], bool]  # whether we wrote it there, for retention to delete
