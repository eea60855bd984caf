"""Time and memory of `report` and `replay` on large files, beside `json.load` and HTA.

The files repeat a simulated trace, or the real one that BENCH_TRACE names.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...sources.simulator import simulated_ranks
from .harness import Bench, Result

_LAP_IDS = 10_000_000
_IDS = "External id", "correlation", "Ev Idx", "Sequence number", "Python id"
_RANKS = 8
_LOAD = "import json, sys; json.load(open(sys.argv[1]))"
_HTA = (
    "import sys; from hta.trace_analysis import TraceAnalysis as T; "
    "T(trace_dir=sys.argv[1]).get_temporal_breakdown(visualize=False)"
)


def _events() -> list[dict[str, Any]]:
    if not (name := os.environ.get("BENCH_TRACE")):
        return [event for event in simulated_ranks()[0] if event["ph"] == "X"]
    with gzip.open(name) as file:
        return [one for one in json.load(file)["traceEvents"] if one["ph"] != "M"]


def _write(path: Path, megabytes: int, rank: int = 0) -> Path:
    events, lap = _events(), 0
    spans = [one for one in events if one["ph"] == "X"]
    lap_us = int(max(one["ts"] + one["dur"] for one in spans) - min(one["ts"] for one in spans)) + 9
    steps = [one for one in spans if one["name"].startswith("ProfilerStep#")]
    header = {"distributedInfo": {"rank": rank, "world_size": _RANKS}}
    with path.open("w") as file:
        file.write(f'{json.dumps(header)[:-1]},\n"traceEvents": [')
        while file.tell() < megabytes * 10**6:
            for event in events:
                event["ts"] = round(event["ts"] + lap_us, 3)
                args = event.get("args", {})
                args |= {key: args[key] + _LAP_IDS for key in _IDS if args.get(key)}
            for step in steps:
                step["name"] = f"ProfilerStep#{int(step['name'][13:]) + len(steps)}"
            file.write("," * bool(lap) + json.dumps(events)[1:-1])
            lap += 1
        file.write("]}")
    return path


class _Cost(NamedTuple):
    cpu_s: float
    wall_s: float
    peak_mb: float


def _cost(*arguments: object) -> _Cost:
    began, quiet = time.monotonic(), subprocess.DEVNULL
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"{process.args!r} failed")
    return _Cost(usage.ru_utime + usage.ru_stime, time.monotonic() - began, usage.ru_maxrss / 1000)


def _one_file(folder: Path) -> Iterator[Result]:
    small = _cost("-m", "kinestream", "report", _write(folder / "trace.json", 100))
    ours = _cost("-m", "kinestream", "report", path := _write(folder / "trace.json", 1000))
    peers = _cost("-c", _LOAD, path)
    target = "less than json.load", ours.cpu_s < peers.cpu_s
    yield Result("report of 1 GB, CPU time", ours.cpu_s, "s", "json.load", peers.cpu_s, "", target)
    target = "under 500 MB", ours.peak_mb < 500
    yield Result("its peak memory", ours.peak_mb, "MB", "json.load", peers.peak_mb, "", target)
    target = "at most 11x", ours.cpu_s <= 11 * small.cpu_s
    yield Result("its CPU time", ours.cpu_s, "s", "that of 100 MB", small.cpu_s, "", target)
    options = "--speed", "max", "--listen", "127.0.0.1:0", "--trace-dir", folder / "out"
    replay = _cost("-m", "kinestream", "replay", path, *options)
    yield Result("replay of 1 GB, CPU time", replay.cpu_s, "s", "json.load", peers.cpu_s)
    yield Result("its peak memory", replay.peak_mb, "MB", "json.load", peers.peak_mb)


def _folder(folder: Path) -> Iterator[Result]:
    for rank in range(_RANKS):
        _write(folder / f"rank{rank}.json", 1000 // _RANKS, rank)
    ours, peers = _cost("-m", "kinestream", "report", folder), _cost("-c", _HTA, folder)
    target = "at most a third", 3 * ours.wall_s <= peers.wall_s
    measure = f"report of 1 GB in {_RANKS} files, time taken"
    yield Result(measure, ours.wall_s, "s", "HTA", peers.wall_s, "", target)


def replay_cost(_: Bench) -> Iterator[Result]:
    for measure in (_one_file, _folder):
        with tempfile.TemporaryDirectory() as folder:
            yield from measure(Path(folder))
