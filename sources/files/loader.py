"""Finds trace files and reads them into recordings."""

import bisect
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from ...stream.analysis.incidents.policy import policy_of
from ...stream.model.digest import Cut
from ...stream.model.errors import KinestreamError, describe
from ...stream.model.losses import LEFT_OUT, PAUSED, UNCOUNTED, UNFINISHED_FILE, Loss
from ...stream.model.metadata import decode_json
from ...stream.model.process import REPLAY_HOST, SUMMARY_KEY, Process
from ...stream.model.rows import LATEST_NS
from ...stream.model.text import valid_unicode
from .events import EventReader
from .lanes import Lanes
from .left_out import thinning_in
from .loaded_trace import LoadedTrace, Part
from .spool import Spool
from .trace_file import Progress, Trace, TraceFile, check_events, may_be_a_trace
from .unpacking import NotATraceError
from .values import checked_metadata, member
from .workers import read_files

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


class NothingToReplayError(KinestreamError):
    def __init__(self) -> None:
        super().__init__("there is nothing to replay: no trace with an activity was found")


class Loader:
    """`for_answers` says that the activities will only be analysed, which is quicker to read."""

    def __init__(
        self,
        warn: Callable[[str], None],
        progress: Progress,
        reserve_mb: float | None = None,
        for_answers: bool = False,
    ) -> None:
        self.spool = Spool(reserve_mb)
        self._warn, self._progress, self._for_answers = warn, progress, for_answers
        self._has_met_summary = False

    def load(self, files: dict[Path, bool]) -> list[LoadedTrace]:
        """Read what `find_files` found. A bad file is skipped only if the user did not name it."""
        by_process: dict[object, list[Part]] = {}
        events = 0
        results = read_files([*files], self.spool, self._for_answers, self._progress)
        with contextlib.closing(results):
            for (path, is_named), found in zip(files.items(), results, strict=True):
                check_events(events := events + found.events)
                try:
                    for key, part in self._parts(found):
                        if len(part.contents) or part.contents.incidents or part.losses:
                            by_process.setdefault(key or object(), []).append(part)
                except NotATraceError as error:
                    if is_named:
                        raise KinestreamError(f"cannot replay {path}: {describe(error)}") from None
                    if may_be_a_trace(path.name):
                        self._warn(f"skipped {path}: {describe(error)}")
        filled = [parts for parts in by_process.values() if any(part.contents for part in parts)]
        if not filled:
            raise NothingToReplayError
        traces = [LoadedTrace(parts, self.spool) for parts in filled]
        _give_to_named_ranks(traces)
        return traces

    def record(self, events: Iterable[Any], header: dict[str, Any]) -> LoadedTrace:
        """A recording of events that are in no file."""
        reader = EventReader(self.spool)
        reader.read(list(events))
        return LoadedTrace([self._part(Trace("", header, reader.finish()))[1]], self.spool)

    def _parts(self, found: TraceFile) -> list[tuple[object, Part]]:
        for text in found.warnings:
            self._warn(text)
        if found.refusal:
            raise NotATraceError(found.refusal)
        for trace in found.traces:
            if trace.header.get(SUMMARY_KEY) and not self._has_met_summary:
                self._has_met_summary = True
                self._warn(
                    f"{trace.name} is a hub's summary, with only steps and collectives; answers "
                    "about kernels, ops, idle time and stragglers need the hosts' own files"
                )
        return list(map(self._part, found.traces))

    def _part(self, trace: Trace) -> tuple[object, Part]:
        header, contents = trace.header, trace.contents
        ours = member(header, "kinestream", dict) or {}
        if (member(ours, "format", int) or 0) > NEWEST_FORMAT:
            raise NotATraceError("a newer kinestream wrote it; upgrade")
        ours = ours and ours | (member(header, "kinestream_role", dict) or {})
        base_ns, first_ns, last_ns = _base_ns(header), 0, 0
        if len(contents):
            starts, ends = contents.index["start_ns"], contents.index["end_ns"]
            first_ns, last_ns = int(starts.min()) + base_ns, int(ends.max()) + base_ns
            if max(last_ns, -first_ns) >= LATEST_NS:
                raise NotATraceError(
                    "its times lie past the year 2116; they should be microseconds"
                )
            starts += base_ns
            ends += base_ns
        process = self._process(contents.lanes, header, ours, trace.name)
        losses = [
            Loss("replay", why, count, first_ns, first_ns)
            for why, count in contents.skipped.items()
        ]
        if trace.is_unfinished and len(contents):
            losses.append(Loss("recorded", UNFINISHED_FILE, UNCOUNTED, last_ns, last_ns))
        ended_ns = member(member(header, "kinestream_counts", dict) or {}, "ended_ns", int) or 0
        ended_ns = ended_ns if last_ns <= ended_ns < LATEST_NS else last_ns * bool(ended_ns)
        run = str(ours.get("started_ns")), str(header.get("trace_id"))
        # Not by rank, which a process can learn late, unless its file names no host.
        rank = process.rank if process.host == REPLAY_HOST else None
        key = (process.host, process.pid, rank, *run) if ours else None
        losses += _recorded_losses(header)
        thinning = thinning_in(ours, header, max(last_ns, ended_ns))
        part = Part(process, contents, tuple(losses), bool(ours), ended_ns, thinning)
        part.is_merged = "kinestream_parts" in header
        part.is_being_written = trace.is_being_written
        return key, part

    def _process(
        self, lanes: Lanes, header: dict[str, Any], ours: dict[str, Any], path: str
    ) -> Process:
        pids = [pid for pid, ran_ops in lanes.cpu_pids.items() if ran_ops]
        pids += [pid for pid in lanes.cpu_pids if pid not in lanes.device_of_pid and pid >= 0]
        pid = member(ours, "pid", int) or next(iter(pids), 0)
        kept: dict[str, Any] = {}
        for key in [key for key in header if key not in _REWRITTEN_KEYS]:
            if len(members := checked_metadata({key: header[key]})) <= _MAX_HEADER_BYTES:
                kept |= decode_json(b"{%b}" % members)
            else:
                self._warn(f"{path}: left out the top-level key {key!r}, which is over 1 MiB")
        distributed = kept["distributedInfo"] = member(kept, "distributedInfo", dict) or {}
        rank = str(distributed.get("rank"))
        return Process(
            pid,
            host=valid_unicode(member(header, "host_name", str) or REPLAY_HOST)[:256],
            name=lanes.pid_names.get(pid, ""),
            rank=int(rank) if rank.isascii() and rank.isdigit() and len(rank) < 10 else 0,
            world_size=member(distributed, "world_size", int),
            started_ns=member(ours, "started_ns", int) or 0,
            helper=ours.get("helper") is True,
            simulated=ours.get("simulated") is True,
            job=valid_unicode(member(ours, "job", str) or "")[:256],
            header=kept,
            command=valid_unicode(member(ours, "command", str) or "")[:1024],
            cut=_cut_in(ours),
            trace_ids={
                name: valid_unicode(given)[:256]
                for name in ("trace_id", "group_trace_id")
                if (given := member(header, name, str))
            },
        )


def _cut_in(ours: dict[str, Any]) -> Cut | None:
    try:
        cut = msgspec.convert(ours, Cut)
    except msgspec.ValidationError:
        return None
    times = [*cut.period, *(ns for step in cut.steps or () for ns in (step.start_ns, step.end_ns))]
    is_valid = cut.period[0] <= cut.period[1] and all(0 <= ns < LATEST_NS for ns in times)
    return cut if is_valid else None


def _base_ns(header: dict[str, Any]) -> int:
    given = header.get("baseTimeNanoseconds") or 0
    try:
        if abs(float(given)) < LATEST_NS:
            return int(given)
    except (TypeError, ValueError, OverflowError):
        pass
    raise NotATraceError("its baseTimeNanoseconds is not a time")


def _recorded_losses(header: dict[str, Any]) -> Iterator[Loss]:
    """What was dropped when the file was written is missing from its replay too."""
    types = {"stage": str, "reason": str, "count": int, "start_ns": int, "end_ns": int}
    counts = member(header, "kinestream_counts", dict) or {}
    keys = "dropped", PAUSED, LEFT_OUT
    dropped = [loss for key in keys for loss in member(counts, key, list) or []]
    for loss in [loss for loss in dropped if isinstance(loss, dict)][:64]:
        _, reason, count, *period = fields = [member(loss, *typed) for typed in types.items()]
        if None not in fields and count >= 0:
            yield Loss("recorded", valid_unicode(reason)[:64], count, *period)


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
        left_out = "captures" if folder == str(top) else None
        inner[:] = [name for name in inner if name[0] != "." and name != left_out]
        wanted = (name for name in names if name[0] != "." and not name.endswith(".parquet"))
        yield from filter(Path.is_file, (Path(folder, name) for name in wanted))


def _give_to_named_ranks(traces: list[LoadedTrace]) -> None:
    """An incident of a whole job is in the file of whichever rank's batch brought it."""
    ranks = [trace for trace in traces if not trace.process.helper]
    for teller in (trace.process for trace in ranks):
        for said in [said for said in teller.recorded if policy_of(said.type).is_of_job]:
            named = [
                trace
                for trace in ranks
                if (trace.process.job, trace.process.rank) == (teller.job, said.details.get("rank"))
                and trace.first_ns <= said.end_ns
            ]
            if named:  # several, if that rank was restarted
                teller.recorded.remove(said)
                owner = max(named, key=lambda trace: trace.first_ns).process
                bisect.insort(owner.recorded, said, key=lambda incident: incident.end_ns)
