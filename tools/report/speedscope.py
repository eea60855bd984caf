"""Writes flame graphs in speedscope's format."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from ...sources.files.loader import find_files
from ...stream.model.errors import KinestreamError, describe
from ...stream.model.extent import CPU
from ...stream.model.frames import parsed_frame
from ...stream.model.tally import Tally
from ...stream.recording.summary import Summary
from ...stream.results.flame import weighted_stacks
from ...stream.wire.store.bucket import bucket_in
from ..playing import warn

_SCHEMA = "https://www.speedscope.app/file-format-schema.json"


class _Profile(msgspec.Struct, rename="camel", tag="sampled"):
    name: str
    unit: str
    start_value: int
    end_value: int
    samples: list[list[int]]
    weights: list[int]


def check_not_an_input(path: Path, inputs: Sequence[Path]) -> None:
    """An earlier flame graph in an input folder may be replaced, and nothing else there."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        is_flame_graph = _SCHEMA.encode() in file.read(128)
    local = [given for given in inputs if not bucket_in(given)]
    is_input = path.suffix == ".parquet" or any(map(path.samefile, find_files(local)))
    if is_input and not is_flame_graph:
        raise KinestreamError(f"--flame {path} would overwrite an input; choose another file")


def _profiles(summary: Summary) -> Iterator[tuple[str, Tally]]:
    for process, found in summary.processes.items():
        who = f"rank {process.rank}, pid {process.pid}"
        has_gpu = any(device != CPU for _, device in found.tables)
        simulated = " (simulated)" * process.simulated
        idle = f"GPU idle time{simulated}" if has_gpu else "the main thread's time"
        wall, are_whole = weighted_stacks(found.tables, "wall")
        if wall and not are_whole:
            warn(f"not all activities of {who} are at hand, so it has lines and no whole stacks")
            yield f"{who}: {idle}, by line", wall
        elif wall:
            yield f"{who}: wall time", wall
            if has_gpu and (stacks := weighted_stacks(found.tables, "idle")[0]):
                yield f"{who}: {idle}", stacks


def write_speedscope(summary: Summary, path: Path) -> None:
    numbers: dict[str, int] = {}
    profiles = []
    for name, stacks in _profiles(summary):
        times = stacks.column()
        samples = [
            [numbers.setdefault(text, len(numbers)) for text in stack.split("\n")]
            for stack in times
        ]
        weights = list(times.values())
        profiles.append(_Profile(name, "nanoseconds", 0, sum(weights), samples, weights))
    if not profiles:
        raise KinestreamError(
            "there are no Python stacks for --flame. A run has them unless --stack-hz is 0, "
            "and a trace of torch.profiler if it was made with with_stack=True"
        )
    frames = [
        {"name": frame.label} | ({"file": frame.file, "line": frame.line} if frame.file else {})
        for frame in map(parsed_frame.__getitem__, numbers)
    ]
    document = {"$schema": _SCHEMA, "exporter": "kinestream", "shared": {"frames": frames}}
    try:
        path.write_bytes(msgspec.json.encode(document | {"profiles": profiles}))
    except OSError as error:
        raise KinestreamError(f"cannot write {path}: {describe(error)}") from None
