"""The verdict on a hang, from the dumps of PyTorch's Flight Recorder."""

from collections.abc import Iterable
from pathlib import Path

from ..sinks.chrome.ownership import SUFFIX
from ..sources.files.dump_calls import calls_in, world_size_of
from ..sources.files.dump_files import Dump, has_dumps, read_dumps
from ..sources.files.unpacking import NotATraceError
from ..stream.analysis.stops.hang_verdict import hang_verdict
from ..stream.config.selection import Selection
from ..stream.model.batch import Batch
from ..stream.model.errors import KinestreamError, describe
from ..stream.model.frames import Frame, line_of, stack_of
from ..stream.model.incident import Incident
from ..stream.model.process import Process
from ..stream.model.rows import NO_ROWS
from ..stream.model.text import ranks_in_words
from ..stream.recording.memory import MemoryRecording
from ..stream.recording.selection import choose
from ..stream.recording.summarise import summarise
from ..stream.recording.summary import Summary
from ..stream.runtime.observers import say
from .playing import warn

DUMP_HOST = "flight recorder"


def dumps_among(files: Iterable[Path]) -> list[Path]:
    return [
        path for path in files if SUFFIX not in path.name and path.is_file() and has_dumps(path)
    ]


def summarise_dumps(paths: list[Path]) -> Summary:
    recording = MemoryRecording(keeps_all_names=True)
    for job, dumps in _jobs(paths).items():
        world_size = world_size_of(dumps)
        times = [entry.time_created_ns for dump in dumps.values() for entry in dump.entries] or [0]
        hang = _hang_in(dumps, world_size)
        if not hang:
            say(f"no call is under way in the dumps of {job}, so they show no hang")
        named = hang.details["rank"] if hang else None
        for rank in sorted(dumps):
            process = Process(0, DUMP_HOST, "dump", rank, world_size, min(times), job=job)
            told = (hang,) if hang and rank == named else ()
            recording.add(Batch(process, NO_ROWS, min(times)), None)
            recording.add(Batch(process, NO_ROWS, max(times), final=True, incidents=told), None)
    summary = summarise(recording, choose(recording, Selection()))
    summary.jobs = []  # they hold no times to compare
    return summary


def _jobs(paths: list[Path]) -> dict[str, dict[int, Dump]]:
    """They are of one job, unless a rank comes twice. Then each folder holds one."""
    by_folder: dict[str, dict[int, Dump]] = {}
    refusals = []
    for path in paths:
        try:
            for name, rank, dump, refusal in read_dumps(path):
                if dump is None:
                    refusals.append(f"cannot read the dump {name}: {refusal}")
                else:
                    by_folder.setdefault(str(Path(name).parent), {})[rank] = dump
        except (OSError, NotATraceError) as error:
            refusals.append(f"cannot read the dump {path}: {describe(error)}")
    if not by_folder:
        raise KinestreamError(refusals[0])
    for refusal in refusals:
        warn(refusal)
    together = {rank: dump for dumps in by_folder.values() for rank, dump in dumps.items()}
    is_one_job = len(together) == sum(map(len, by_folder.values()))
    return {next(iter(by_folder)): together} if is_one_job else by_folder


def _hang_in(dumps: dict[int, Dump], world_size: int) -> Incident | None:
    ranks, missing = calls_in(dumps, world_size), set(range(world_size)) - dumps.keys()
    verdict = hang_verdict(ranks, world_size, unseen=missing)
    # A rank that has died leaves no dump. With most of them missing, that shows nothing.
    if not verdict.culprits and 0 < len(missing) < len(dumps):
        verdict = hang_verdict(ranks, world_size)
    if not (verdict.culprits or verdict.text):
        return None
    said = verdict.sentence(lambda rank: _whereabouts(dumps.get(rank)))
    if others := missing - set(verdict.culprits):
        said += f"; there is no dump of {ranks_in_words(others)}"
    since = [entry.time_created_ns for dump in dumps.values() for entry in dump.entries[-1:]]
    rank = next((rank for rank in verdict.culprits if rank in dumps), min(dumps))
    details = {"cause": "collective", "rank": rank, **verdict.details(said)}
    return Incident("hang", min(since), max(since), f"hung: {said}", details)


def _whereabouts(dump: Dump | None) -> str:
    if dump is None:
        return "has left no dump"
    if not (stack := dump.entries[-1].stack() if dump.entries else None):
        return ""
    frames = [Frame(frame.name, frame.filename, frame.line).text for frame in reversed(stack)]
    return f"made its last call at {line_of(stack_of(frames)).in_words}"
