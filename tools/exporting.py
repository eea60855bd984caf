"""Writes Chrome traces from the store."""

import contextlib
import gzip
from collections.abc import Sequence
from pathlib import Path

from ..sinks.chrome.excerpt import MAX_PROCESSES, excerpt
from ..sinks.chrome.file import Destination
from ..sinks.chrome.layout import window_files
from ..sinks.chrome.ownership import SUFFIX
from ..sinks.chrome.windows import Windows
from ..sinks.files.free_space import FreeSpace
from ..sources.store.recording import StoreRecording
from ..stream.config.selection import Selection
from ..stream.config.settings import Config
from ..stream.config.times import period_text, zone_text
from ..stream.config.trace_ids import TraceIds
from ..stream.model.errors import KinestreamError
from ..stream.model.losses import Ledger, dropped_text, left_out_text
from ..stream.model.rows import Period
from ..stream.recording.excerpts import (
    batches_of,
    cuts_for_files,
    excerpts_of,
    for_one_file,
    noted_if_silent,
)
from ..stream.recording.one_span import narrowed
from ..stream.recording.recording import Recording, holds_all
from ..stream.recording.runs import Run, unfinished_text
from ..stream.recording.selection import ResolvedSelection, choose
from ..stream.recording.summarise import dropped_in, left_out_of
from ..stream.runtime.observers import Observers, say
from .agent.endpoints import check_trace_dir
from .inputs import open_store

_PERIODS_NAMED = 6


def export(config: Config, paths: Sequence[Path], selection: Selection, output: Path) -> int:
    is_file = output.name.endswith((".json", ".json.gz"))
    if any(output.resolve().is_relative_to(path.resolve()) for path in paths):
        raise KinestreamError(f"cannot export to {output}: it is part of the input")
    if is_file and output.exists():
        raise KinestreamError(f"cannot export to {output}: it exists already")
    if not is_file and any(window_files(output, SUFFIX)):  # `report` would count them twice
        raise KinestreamError(f"cannot export to {output}: it has trace files already")
    with open_store(config, paths) as store:
        chosen = choose(stored := StoreRecording(store), selection)
        recording = narrowed(stored, chosen.span)
        if chosen.span:
            say(chosen.span.coverage_text())
        say(f"exporting {period_text(*chosen.period)}; times are in {zone_text(chosen.period[1])}")
        is_whole = holds_all(recording, chosen.periods)
        left_out = left_out_of(recording, chosen)
        if left_out:
            say(f"warning: {left_out_text(left_out)}")
        if not any(recording.activities(chosen.periods)):
            if is_whole and not left_out:
                raise KinestreamError("no activity was recorded at that time")
            raise KinestreamError(
                f"no exact activities of that time are left; {_left(recording, chosen)}"
            )
        if not is_whole:
            left = _left(recording, chosen, chosen.period)
            fate = "were not stored" if left_out else "are gone"
            say(f"warning: some exact activities of that time {fate}; {left}")
        for run in chosen.runs:
            if run.is_unfinished:
                say(unfinished_text(run.number, run.is_being_recorded))
        if dropped := dropped_in(recording, chosen):
            say(f"warning: {dropped_text(dropped)}")
        check_trace_dir(output.parent if is_file else output)
        if is_file:
            data = _one_file(recording, chosen)
            output.write_bytes(data if output.suffix == ".gz" else gzip.decompress(data))
            print(output)
            return 0
        return max(_write_run(config, recording, chosen, run, output) for run in chosen.runs)


def _left(recording: Recording, chosen: ResolvedSelection, period: Period | None = None) -> str:
    first = next(iter(chosen.periods))
    periods = recording.covered(first, period or first.period)
    nearest = sorted(periods, key=lambda held: abs(held[0] - chosen.period[0]))[:_PERIODS_NAMED]
    named = ", ".join(period_text(*held) for held in sorted(nearest))
    left = f"the store has them for {named}" if named else "the store has only summaries"
    return f"{left}. The rolling traces may have more"


def _one_file(recording: Recording, chosen: ResolvedSelection) -> bytes:
    parts = for_one_file(excerpts_of(recording, chosen))
    if len(parts) > MAX_PROCESSES:
        raise KinestreamError(
            f"one file holds at most {MAX_PROCESSES} processes; export to a folder"
        )
    return excerpt(parts, TraceIds(**chosen.runs[0].first.trace_ids).ids()) if parts else b""


def _write_run(
    config: Config, recording: Recording, chosen: ResolvedSelection, run: Run, folder: Path
) -> int:
    """Windows end only by size."""
    periods = {
        recorded: period
        for recorded, period in chosen.periods.items()
        if recorded.process in run.processes
    }
    own, ledger = ResolvedSelection(periods, [run]), Ledger()
    ids, space = TraceIds(**run.first.trace_ids), FreeSpace(folder, config.reserve_mb)
    cuts = {process.key: cut for process, cut in cuts_for_files(recording, own).items()}
    with contextlib.closing(Observers()) as observers:
        windows = Windows(
            *(Destination(folder, space, ids=ids.ids(), cuts=cuts), ledger, observers),
            lambda path, _: print(path),
            roll=(1e9, config.roll_mb),
        )
        with contextlib.closing(windows):
            windows.advance(own.period[0])
            written = set()
            for batch in batches_of(recording, own):
                if batch.process not in written:
                    batch = noted_if_silent(batch, cuts.get(batch.process.key))
                if len(batch) or batch.process in written:
                    written.add(batch.process)
                    windows.write(batch)
    if lost := ledger.listed():
        say(f"error: the export is not whole; {dropped_text(lost)}")
    return int(bool(lost))
