"""Finds trace files and reads them into recordings."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ...stream.model.errors import KinestreamError, describe
from ...stream.model.losses import UNCOUNTED, Loss
from ...stream.model.process import PIDS_APART, REPLAY_HOST, SUMMARY_KEY, Process
from ...stream.model.rows import LATEST_NS
from ...stream.model.text import valid_unicode
from .events import INDEXED, EventReader, checked_metadata
from .recording import Part, Recording
from .scanner import Scanner
from .spool import Spool
from .unpacking import NotATraceError

MAX_FILE_BYTES = 16 << 30
MAX_EVENTS = 100_000_000
NEWEST_FORMAT = 1
_MAX_HEADER_BYTES = 1 << 20  # for one key, since every file of the replay repeats it
_REWRITTEN_KEYS = (
    "baseTimeNanoseconds",
    "kinestream",
    "kinestream_counts",
    "kinestream_parts",
    "kinestream_repaired",
    "kinestream_role",
    "traceName",
)
_TRACE_NAMES = (".json", ".json.gz", ".part")
_TIMES = slice(INDEXED.index("start_ns"), INDEXED.index("end_ns") + 1)


class NothingToReplayError(KinestreamError):
    def __init__(self) -> None:
        super().__init__("there is nothing to replay: no trace with an activity was found")


class Loader:
    """`progress` is told how many more bytes have been read."""

    def __init__(
        self,
        warn: Callable[[str], None],
        progress: Callable[[int], object],
        reserve_mb: float | None = None,
    ) -> None:
        self.spool = Spool(reserve_mb)
        self._warn = warn
        self._progress = progress
        self._events = 0
        self._has_met_summary = False

    def load(self, files: dict[Path, bool]) -> list[Recording]:
        """Read what `find_files` found. A bad file is skipped only if the user did not name it."""
        by_process: dict[object, list[Part]] = {}
        for path, is_named in files.items():
            try:
                found = self._read_file(path)
            except (NotATraceError, OSError) as error:
                if is_named:
                    raise KinestreamError(f"cannot replay {path}: {describe(error)}") from None
                if path.name.endswith(_TRACE_NAMES):
                    self._warn(f"skipped {path}: {describe(error)}")
                continue
            for key, part in found:
                if len(part.index) or part.reader.incidents:
                    by_process.setdefault(key or path, []).append(part)
        for key, parts in list(by_process.items()):
            if not any(len(part.index) for part in parts):
                del by_process[key]
        if not by_process:
            raise NothingToReplayError
        return [Recording(by_process.pop(key), self.spool) for key in list(by_process)]

    def record(self, events: Iterable[Any], header: dict[str, Any]) -> Recording:
        """A recording of events that are in no file."""
        reader = EventReader(self.spool)
        for event in events:
            reader.read(event)
        return Recording([self._part(reader, header, "")[1]], self.spool)

    def _read_file(self, path: Path) -> list[tuple[object, Part]]:
        reader, reported = EventReader(self.spool), 0
        others: dict[int, EventReader] = {}  # a download from the page can hold several processes
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise NotATraceError(f"it is over the limit of {MAX_FILE_BYTES >> 30} GiB")
            scanner = Scanner(file)
            for count, event in enumerate(scanner.events(), 1):
                if number := _take_part_number(event, scanner.header):
                    others[number] = others.get(number) or EventReader(self.spool)
                    others[number].read(event)
                    self._events += 1
                else:
                    reader.read(event)
                if count % 1024 == 0:
                    self._check(reader)
                    self._progress(scanner.bytes_read - reported)
                    reported = scanner.bytes_read
        self._progress(scanner.bytes_read - reported)
        self._check(reader)
        self._events += reader.seen
        if scanner.is_truncated and not reader.seen:
            raise NotATraceError("it ends before its first event")
        if scanner.is_truncated:
            unplaced = "" if "baseTimeNanoseconds" in scanner.header else ", with no base time"
            self._warn(f"{path} is cut short; replaying its {reader.seen:,} whole events{unplaced}")
        for reason, count in reader.skipped.items():
            self._warn(f"{path}: left out {count:,} × {reason.replace('_', ' ')}")
        if scanner.header.get(SUMMARY_KEY) and not self._has_met_summary:
            self._has_met_summary = True
            self._warn(
                f"{path} is a hub's summary, with only steps and collectives; answers about "
                "kernels, ops, idle time and stragglers need the hosts' own files"
            )
        is_unfinished = scanner.is_truncated or scanner.header.get("kinestream_repaired") is True
        found = [self._part(reader, scanner.header, str(path), is_unfinished)]
        for number, own in sorted(others.items()):
            identity = scanner.header["kinestream_parts"][number]
            header: dict[str, Any] = scanner.header | {"kinestream_counts": {}}
            header |= identity if type(identity) is dict else {}
            found.append(self._part(own, header, str(path)))
        return found

    def _check(self, reader: EventReader) -> None:
        if reader.seen and reader.skipped["malformed_event"] == reader.seen:
            raise NotATraceError('its items are not trace events, which have a "ph" and a "ts"')
        if self._events + reader.seen > MAX_EVENTS:
            raise KinestreamError(f"the traces hold over {MAX_EVENTS:,} events; replay fewer")

    def _part(
        self, reader: EventReader, header: dict[str, Any], path: str, is_unfinished: bool = False
    ) -> tuple[object, Part]:
        index, ours = reader.index(), _member(header, "kinestream", dict) or {}
        if (_member(ours, "format", int) or 0) > NEWEST_FORMAT:
            raise NotATraceError("a newer kinestream wrote it; upgrade")
        ours = ours and ours | (_member(header, "kinestream_role", dict) or {})
        base_ns = _base_ns(header)
        times = index[:, _TIMES]
        if len(index) and max(int(times.max()) + base_ns, -int(times.min()) - base_ns) >= LATEST_NS:
            raise NotATraceError("its times lie past the year 2116; they should be microseconds")
        index[:, _TIMES] += base_ns
        process = self._process(reader, header, ours, path)
        first_ns = int(index[:, _TIMES].min()) if len(index) else 0
        losses = [
            Loss("replay", why, count, first_ns, first_ns) for why, count in reader.skipped.items()
        ]
        if is_unfinished and len(index):
            last_ns = int(index[:, _TIMES].max())
            losses.append(Loss("recorded", "unfinished_file", UNCOUNTED, last_ns, last_ns))
        run = str(ours.get("started_ns")), str(header.get("trace_id"))
        # Not by rank, which a process can learn late, unless its file names no host.
        rank = process.rank if process.host == REPLAY_HOST else None
        key = (process.host, process.pid, rank, *run) if ours else None
        return key, Part(process, index, reader, (*losses, *_recorded_losses(header)), bool(ours))

    def _process(
        self, reader: EventReader, header: dict[str, Any], ours: dict[str, Any], path: str
    ) -> Process:
        pids = [pid for pid, ran_ops in reader.cpu_pids.items() if ran_ops]
        pids += [pid for pid in reader.cpu_pids if pid not in reader.device_of_pid and pid >= 0]
        pid = _member(ours, "pid", int) or next(iter(pids), 0)
        kept: dict[str, Any] = {}
        for key in [key for key in header if key not in _REWRITTEN_KEYS]:
            if len(members := checked_metadata({key: header[key]})) <= _MAX_HEADER_BYTES:
                kept |= json.loads(b"{%b}" % members)
            else:
                self._warn(f"{path}: left out the top-level key {key!r}, which is over 1 MiB")
        distributed = kept["distributedInfo"] = _member(kept, "distributedInfo", dict) or {}
        rank = str(distributed.get("rank"))
        return Process(
            pid,
            host=valid_unicode(_member(header, "host_name", str) or REPLAY_HOST)[:256],
            name=reader.pid_names.get(pid, ""),
            rank=int(rank) if rank.isascii() and rank.isdigit() and len(rank) < 10 else 0,
            world_size=_member(distributed, "world_size", int),
            helper=ours.get("helper") is True,
            simulated=ours.get("simulated") is True,
            job=valid_unicode(_member(ours, "job", str) or "")[:256],
            header=kept,
            command=valid_unicode(_member(ours, "command", str) or "")[:1024],
            trace_ids={
                name: valid_unicode(given)[:256]
                for name in ("trace_id", "group_trace_id")
                if (given := _member(header, name, str))
            },
        )


def _take_part_number(event: Any, header: dict[str, Any]) -> int:
    """Which of a file's processes an event is of. Its pid is made that process's own again."""
    if type(parts := header.get("kinestream_parts")) is not list or type(event) is not dict:
        return 0
    number = ((_member(event, "pid", int) or 0) + PIDS_APART // 4) // PIDS_APART
    if not 0 < number < min(len(parts), 128):
        return 0
    event["pid"] -= number * PIDS_APART
    return int(number)


def _member(values: dict[str, Any], key: str, wanted: type) -> Any:
    value = values.get(key)
    fits = type(value) is wanted and (not isinstance(value, int) or abs(value) < LATEST_NS)
    return value if fits else None


def _base_ns(header: dict[str, Any]) -> int:
    given = header.get("baseTimeNanoseconds") or 0
    try:
        if abs(float(given)) < LATEST_NS:
            return int(given)
    except (TypeError, ValueError, OverflowError):
        pass
    raise NotATraceError("its baseTimeNanoseconds is not a time")


def _recorded_losses(header: dict[str, Any]) -> list[Loss]:
    """What was dropped when the file was written is missing from its replay too."""
    types = {"stage": str, "reason": str, "count": int, "start_ns": int, "end_ns": int}
    dropped = _member(_member(header, "kinestream_counts", dict) or {}, "dropped", list) or []
    found = [
        [_member(one, *typed) for typed in types.items()]
        for one in dropped
        if isinstance(one, dict)
    ]
    return [
        Loss("recorded", valid_unicode(reason)[:64], count, start_ns, end_ns)
        for _, reason, count, start_ns, end_ns in (one for one in found[:64] if None not in one)
        if count >= 0
    ]


def find_files(paths: Iterable[Path]) -> dict[Path, bool]:
    """The files to read, and for each whether the user named it or only its folder."""
    files: dict[Path, tuple[Path, bool]] = {}
    for path in paths:
        if not path.exists():
            raise KinestreamError(f"cannot replay {path}: there is no such file or folder")
        if not path.is_dir():
            files[path.resolve()] = path, True
            continue
        for inside in sorted(_files_under(path)):
            files.setdefault(inside.resolve(), (inside, False))
    return dict(files.values())


def _files_under(top: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(top):
        is_top = folder == str(top)
        inner[:] = [one for one in inner if one[0] != "." and not (is_top and one == "captures")]
        own = (Path(folder, one) for one in names if one[0] != "." and not one.endswith(".parquet"))
        yield from filter(Path.is_file, own)
