"""Writes Chrome traces from the store."""

import contextlib
import gzip
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..sinks.chrome.excerpt import MAX_PROCESSES, excerpt
from ..sinks.chrome.file import Destination
from ..sinks.chrome.layout import window_files
from ..sinks.chrome.ownership import SUFFIX
from ..sinks.chrome.windows import Windows
from ..sinks.files.free_space import FreeSpace
from ..sources.store.batches import batches_of
from ..sources.store.events import dropped_in
from ..sources.store.exact import Exact
from ..sources.store.selection import ResolvedSelection, choose
from ..sources.store.store import Store
from ..sources.store.sums import holds_all
from ..stream.config.selection import Selection
from ..stream.config.settings import Config
from ..stream.config.times import period_text, zone_text
from ..stream.config.trace_ids import TraceIds
from ..stream.model.batch import Batch, coalesced
from ..stream.model.errors import KinestreamError
from ..stream.model.losses import Ledger, dropped_text
from ..stream.recording.runs import Run, unfinished_text
from ..stream.runtime.observers import Observers, say
from .agent.endpoints import check_trace_dir
from .inputs import open_store

MOST_ROWS_IN_ONE_FILE = 1_000_000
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
        choice, exact = choose(store, selection), Exact(store)
        say(f"exporting {period_text(*choice.period)}; times are in {zone_text(choice.period[1])}")
        if not exact.groups(choice.by_id):
            raise KinestreamError(
                f"no exact activities of that time are left; {_left(store, choice)}"
            )
        if not holds_all(store, exact, choice):
            left = _left(store, choice, *choice.period)
            say(f"warning: some exact activities of that time are gone; {left}")
        for run in choice.runs:
            if run.is_unfinished:
                say(unfinished_text(run.number, run.is_being_recorded))
        if dropped := dropped_in(store, choice):
            say(f"warning: {dropped_text(dropped)}")
        check_trace_dir(output.parent if is_file else output)
        if is_file:
            data = _one_file(store, choice)
            output.write_bytes(data if output.suffix == ".gz" else gzip.decompress(data))
            print(output)
            return 0
        return max(_write_run(config, store, choice, run, output) for run in choice.runs)


def _left(store: Store, choice: ResolvedSelection, *period: int) -> str:
    first = next(iter(choice.periods))
    periods = Exact(store).covered(first.id, *period or (first.start_ns, first.end_ns))
    nearest = sorted(periods, key=lambda one: abs(one[0] - choice.period[0]))[:_PERIODS_NAMED]
    named = ", ".join(period_text(*one) for one in sorted(nearest))
    left = f"the store has them for {named}" if named else "the store has only summaries"
    return f"{left}. The rolling traces may have more"


def _one_file(store: Store, choice: ResolvedSelection) -> bytes:
    batches = [batch for batch in joined_for_one_file(batches_of(store, choice)) if len(batch)]
    if len(batches) > MAX_PROCESSES:
        raise KinestreamError(
            f"one file holds at most {MAX_PROCESSES} processes; export to a folder"
        )
    periods = {one.process: one.accounted(*period) for one, period in choice.periods.items()}
    is_part = not choice.is_whole and holds_all(store, Exact(store), choice)
    ids = TraceIds(**choice.runs[0].first.trace_ids).ids()
    return excerpt(batches, ids, periods if is_part else {}) if batches else b""


def joined_for_one_file(batches: Iterable[Batch]) -> list[Batch]:
    def bounded() -> Iterator[Batch]:
        count = 0
        for batch in batches:
            if (count := count + len(batch)) > MOST_ROWS_IN_ONE_FILE:
                raise KinestreamError(
                    f"one file holds at most {MOST_ROWS_IN_ONE_FILE:,} activities; "
                    "choose less, or export to a folder"
                )
            yield batch

    return coalesced(bounded())


def _write_run(
    config: Config, store: Store, choice: ResolvedSelection, run: Run, folder: Path
) -> int:
    """Windows end only by size."""
    periods = {
        one: period for one, period in choice.periods.items() if one.process in run.processes
    }
    own, ledger = ResolvedSelection(periods, [run]), Ledger()
    ids, space = TraceIds(**run.first.trace_ids), FreeSpace(folder, config.reserve_mb)
    with contextlib.closing(Observers()) as observers:
        windows = Windows(
            *(Destination(folder, space, ids=ids.ids()), ledger, observers),
            lambda path, _: print(path),
            roll=(1e9, config.roll_mb),
        )
        with contextlib.closing(windows):
            windows.advance(own.period[0])
            written = set()
            for batch in batches_of(store, own):
                if len(batch) or batch.process in written:
                    written.add(batch.process)
                    windows.write(batch)
    if lost := ledger.listed():
        say(f"error: the export is not whole; {dropped_text(lost)}")
    return int(bool(lost))
