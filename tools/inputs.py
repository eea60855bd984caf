"""Opens what a command was given: trace files, stores, or folders that have both."""

import contextlib
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..sinks.chrome.ownership import SUFFIX, own_header
from ..sinks.files.free_space import FreeSpace
from ..sinks.store.sink import StoreSink
from ..sources.files.loaded_trace import LoadedTrace
from ..sources.files.loader import NothingToReplayError, find_files
from ..sources.files.trace_file import current_path, may_be_a_trace
from ..sources.store.finding import find_stores
from ..stream.config.selection import Selection
from ..stream.config.settings import Config
from ..stream.model.losses import UNFINISHED_FILE
from ..stream.model.process import Process
from ..stream.recording.one_span import narrowed
from ..stream.recording.selection import choose
from ..stream.recording.summarise import summarise
from ..stream.recording.summary import Summary
from ..stream.runtime.observers import Observers, say
from ..stream.runtime.status import Status
from ..stream.runtime.supervisor import Sink
from ..stream.wire.store.bucket import bucket_in
from .dumps import dumps_among, summarise_dumps
from .playing import play, warn
from .reading import open_recordings

if TYPE_CHECKING:
    from ..sources.store.store import Store


def study(
    config: Config,
    paths: Sequence[Path],
    selection: Selection,
    by_step: bool = False,
    with_stacks: bool = False,
) -> Summary:
    """`by_step` and `with_stacks` ask for what only a diff and a flame graph need."""
    local = [path for path in paths if not bucket_in(path)]
    if not (dumps := dumps_among(files := find_files(local))):
        return _study_recordings(config, paths, selection, by_step, with_stacks)
    of_dumps = summarise_dumps(dumps)
    others = (path.name for path in files.keys() - set(dumps))
    if len(local) == len(paths) and not (find_stores(paths) or any(map(may_be_a_trace, others))):
        return of_dumps
    summary = _study_recordings(config, paths, selection, by_step, with_stacks)
    summary.incidents += of_dumps.incidents
    return summary


def _trace_files(paths: Sequence[Path]) -> dict[Path, bool]:
    files = find_files(paths)
    dumps = set(dumps_among(files))
    return {path: is_named for path, is_named in files.items() if path not in dumps}


def _study_recordings(
    config: Config, paths: Sequence[Path], selection: Selection, by_step: bool, with_stacks: bool
) -> Summary:
    stores, has_bucket = find_stores(paths), any(map(bucket_in, paths))
    thresholds = "hang_seconds", "slow_step_factor"
    has_threshold = any(getattr(config, name) != getattr(Config, name) for name in thresholds)
    if (stores or has_bucket) and has_threshold:
        if not has_bucket and any(path.name.endswith(SUFFIX) for path in find_files(paths)):
            warn("a threshold needs trace files, so what only the store has is left out")
            stores = []
        else:
            warn("a threshold needs trace files, so these incidents are as they were judged live")
    if not (stores or has_bucket or selection or by_step):
        return summarise_files(config, _trace_files(paths))
    from ..sources.store.recording import StoreRecording

    with open_store(config, paths, stores) as store:
        recording = StoreRecording(store)
        chosen = choose(recording, selection)
        own = narrowed(recording, chosen.span, on_one_thread=True)
        summary = summarise(own, chosen, with_stacks=with_stacks, by_step=by_step)
        if chosen.span:
            say(chosen.span.coverage_text(summary.is_exact))
        return summary


def summarise_files(config: Config, files: dict[Path, bool]) -> Summary:
    """All of them, which needs only their digests, and so no temporary store."""
    with open_recordings(files, warn, config.reserve_mb, for_answers=True) as traces:
        _await_the_rest(traces)
        recording = play(config, traces)
    unfinished = _unfinished(traces)
    for recorded in recording.processes():
        recorded.has_ended = recorded.process not in unfinished
        recorded.is_being_recorded = unfinished.get(recorded.process, False)
    return summarise(recording, choose(recording, Selection()))


@contextlib.contextmanager
def open_store(
    config: Config, paths: Sequence[Path], folders: list[Path] | None = None
) -> Iterator["Store"]:
    """What only trace files have is first played into temporary stores."""
    from ..sources.store.store import Store

    places = list(filter(None, map(bucket_in, paths)))
    paths = [path for path in paths if not bucket_in(path)]
    folders = find_stores(paths) if folders is None else folders
    files = _trace_files(paths)
    headers = _stored_headers(files, folders)
    if places:
        from ..sources.store.in_bucket import StoreInBuckets

        store: Store = StoreInBuckets(places, folders, warn)
    elif folders or files:
        store = Store(folders, warn)
    else:
        raise NothingToReplayError
    with contextlib.ExitStack() as stack:

        def temporary() -> Path:
            return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kinestream-")))

        if headers:
            from .recovery import recover

            recover(config, store, headers, temporary)
        if unstored := {path: named for path, named in files.items() if path not in headers}:
            with contextlib.suppress(*[NothingToReplayError] * bool(folders or places)):
                traces = _play_into(folder := temporary(), config, unstored)
                store.add_folder(folder)
                store.mark_unfinished(_unfinished(traces))
        yield store


def _stored_headers(files: Iterable[Path], stores: list[Path]) -> dict[Path, dict[str, Any]]:
    """Of the files whose agent has also written the store beside them."""
    roots = [folder.resolve().parent for folder in stores]
    return {
        path: header
        for path in files
        for root in roots
        if (real := path.resolve()).is_relative_to(root)
        and (header := own_header(root, real) or own_header(root, current_path(real)))
        and header.get("stored")
    }


def _play_into(folder: Path, config: Config, files: dict[Path, bool]) -> list[LoadedTrace]:
    def make_sink(status: Status, observers: Observers) -> Sink:
        space = FreeSpace(folder, config.reserve_mb)
        return StoreSink(folder, math.inf, space, status, observers).sink

    with open_recordings(files, warn, config.reserve_mb) as traces:
        _await_the_rest(traces)
        play(config, traces, make_sink)
    return traces


def _await_the_rest(traces: list[LoadedTrace]) -> None:
    """What a live agent has yet to write is no loss, unlike what an earlier one left out."""
    for trace in traces:
        if trace.is_being_recorded:
            cuts = [loss for loss in trace.losses if loss.reason == UNFINISHED_FILE]
            last = max(cuts, key=lambda loss: loss.end_ns, default=None)
            trace.losses = tuple(loss for loss in trace.losses if loss is not last)


def _unfinished(traces: list[LoadedTrace]) -> dict[Process, bool]:
    """Each with whether it is still being recorded."""
    return {trace.process: trace.is_being_recorded for trace in traces if trace.is_unfinished}
