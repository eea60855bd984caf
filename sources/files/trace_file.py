"""Reads one file, which may be an archive of traces, each of several processes."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from ...stream.model.errors import KinestreamError, describe
from ...stream.model.text import valid_unicode
from ...stream.wire.locks import is_locked
from .events import MALFORMED, Contents, EventReader
from .formats import other_format
from .merged import MAX_PROCESSES, Key, by_process, headers_of
from .scanner import Scanner
from .spool import Spool
from .unpacking import ArchiveError, Chunks, NotATraceError, Unpacker
from .validation import take_out_impossible
from .vendors import not_understood
from .whole_numbers import mended_header

MAX_FILE_BYTES = 16 << 30
MAX_EVENTS = 100_000_000
_PACKINGS = ("", ".gz", ".zst", ".xz", ".bz2")
_TRACE_NAMES = (".part", ".zip", ".tgz", *(a + b for a in (".json", ".tar") for b in _PACKINGS))
Progress = Callable[[int], object]  # is told how many more bytes have been read


@dataclass
class Trace:
    """Of one process."""

    name: str
    header: dict[str, Any]
    contents: Contents
    is_unfinished: bool = False
    is_being_written: bool = False


@dataclass
class TraceFile:
    traces: list[Trace] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    events: int = 0
    refusal: str = ""  # why it cannot be read
    has_writer: bool = False  # as its reading began


def may_be_a_trace(name: str) -> bool:
    """By its name, so that the user would want to hear if it is skipped."""
    return name.endswith(_TRACE_NAMES) or other_format(name) is not None


def current_path(path: Path) -> Path:
    """An agent may have finished a file since it was listed."""
    return path.with_suffix("") if path.suffix == ".part" and not path.exists() else path


def size_of(path: Path) -> int:
    """0 if it has gone since it was listed, which its reader will say."""
    try:
        return current_path(path).stat().st_size
    except FileNotFoundError:
        return 0


def check_events(count: int) -> None:
    if count > MAX_EVENTS:
        raise KinestreamError(f"the traces hold over {MAX_EVENTS:,} events; replay fewer")


class FileReader:
    def __init__(self, spool: Spool, for_answers: bool, progress: Progress) -> None:
        self._spool, self._for_answers, self._progress = spool, for_answers, progress

    def read(self, path: Path) -> TraceFile:
        path = current_path(path)
        found = TraceFile(has_writer=path.suffix == ".part" and is_locked(path))
        try:
            with path.open("rb") as file:
                if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                    raise NotATraceError(f"it is over the limit of {MAX_FILE_BYTES >> 30} GiB")
                for member, chunks in Unpacker(file, self._progress).files():
                    self._read_member(found, path, member, chunks)
        except (NotATraceError, OSError) as error:
            return TraceFile(refusal=other_format(path.name) or describe(error))
        if not found.traces:
            return TraceFile(
                warnings=found.warnings, refusal="it is an archive with no trace in it"
            )
        return found

    def _read_member(self, found: TraceFile, path: Path, member: str, chunks: Chunks) -> None:
        """An archive is read as a folder is."""
        parts = PurePosixPath(member).parts
        if "captures" in parts[:-1] or any(part[0] == "." and part != ".." for part in parts):
            return
        name = f"{path}:{valid_unicode(member)}" if member else str(path)
        try:
            self._read_trace(found, name, Scanner(chunks))
        except NotATraceError as error:
            if not member or isinstance(error, ArchiveError):
                raise
            if may_be_a_trace(member):
                found.warnings.append(f"skipped {name}: {other_format(member) or error}")

    def _read_trace(self, found: TraceFile, name: str, scanner: Scanner) -> None:
        readers: dict[Key, EventReader] = {0: EventReader(self._spool, self._for_answers)}
        seen = 0
        for events in scanner.batches():
            for key, own in by_process(events, scanner.header).items():
                if key not in readers:
                    readers[key] = EventReader(self._spool, self._for_answers)
                readers[key].read(own)
            if len(readers) > MAX_PROCESSES:
                raise NotATraceError(f"it holds over {MAX_PROCESSES:,} processes")
            check_events(found.events + (seen := seen + len(events)))
            if seen > 1024:
                _check_sound(readers[0], seen, scanner)
        _check_sound(readers[0], seen, scanner)
        found.events += seen
        found.warnings += _faults(name, scanner, seen, found.has_writer)
        is_unfinished = scanner.is_truncated or scanner.header.get("kinestream_repaired") is True
        for key, header in headers_of([*readers], mended_header(scanner.header)).items():
            contents = readers.pop(key).finish()
            for reason, count in contents.skipped.items():
                found.warnings.append(f"{name}: left out {count:,} × {reason.replace('_', ' ')}")
            if not key and scanner.unreadable.count:
                contents.skipped["invalid_json"] = scanner.unreadable.count
            if "kinestream" not in header:  # ours must give what was said live
                doubts = (
                    *take_out_impossible(contents, self._spool),
                    *not_understood(contents.lanes),
                )
                found.warnings += (f"{name}: {warning}" for warning in doubts)
            is_being_written = scanner.is_truncated and found.has_writer
            found.traces.append(
                Trace(name, header, contents, is_unfinished and not key, is_being_written)
            )


def _check_sound(reader: EventReader, seen: int, scanner: Scanner) -> None:
    if seen > reader.contents.skipped[MALFORMED]:
        return
    if scanner.unreadable.count:
        raise NotATraceError(f"its JSON is malformed at line {scanner.unreadable.first_line}")
    if seen:
        raise NotATraceError('its items are not trace events, which have a "ph" and a "ts"')
    if scanner.is_truncated:
        raise NotATraceError("it ends before its first event")


def _faults(name: str, scanner: Scanner, seen: int, has_writer: bool) -> Iterator[str]:
    if scanner.is_truncated:
        unplaced = "" if "baseTimeNanoseconds" in scanner.header else ", with no base time"
        state = "still being written" if has_writer else "cut short"
        yield f"{name} is {state}; replaying its {seen:,} whole events{unplaced}"
    for done, broken in (("repaired", scanner.repaired), ("left out", scanner.unreadable)):
        if broken.count:
            place = f"{'the first ' * (broken.count > 1)}at line {broken.first_line:,}"
            yield f"{name}: {done} {broken.count:,} × invalid JSON, {place}"
