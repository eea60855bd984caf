"""Time and memory of `report` and `replay` on large files, beside `json.load` and HTA.

The files repeat a simulated trace, or the real one that BENCH_TRACE names.
"""

import gzip
import os
import sys
import tempfile
from pathlib import Path

import msgspec

from ...sources.simulator import Event, simulated_ranks
from .figures import show
from .programs import KINESTREAM, usage_of

_LAP_IDS = 10_000_000
_IDS = "External id", "correlation", "Ev Idx", "Sequence number", "Python id"
_RANKS = 8
_LOAD = "import json, sys; json.load(open(sys.argv[1]))"
_HTA = (
    "import sys; from hta.trace_analysis import TraceAnalysis as T; "
    "T(trace_dir=sys.argv[1]).get_temporal_breakdown(visualize=False)"
)


def _events() -> list[Event]:
    if not (name := os.environ.get("BENCH_TRACE")):
        return [event for event in simulated_ranks()[0] if event["ph"] == "X"]
    trace = msgspec.json.decode(gzip.decompress(Path(name).read_bytes()))
    return [event for event in trace["traceEvents"] if event["ph"] != "M"]


def _write(path: Path, megabytes: int, rank: int = 0) -> Path:
    events, separator = _events(), b""
    spans = [event for event in events if event["ph"] == "X"]
    end_us = max(span["ts"] + span["dur"] for span in spans)
    lap_us = int(end_us - min(span["ts"] for span in spans)) + 9
    steps = [span for span in spans if span["name"].startswith("ProfilerStep#")]
    with path.open("wb") as file:
        file.write(b'{"distributedInfo": {"rank": %d, "world_size": %d},\n' % (rank, _RANKS))
        file.write(b'"traceEvents": [')
        while file.tell() < megabytes * 10**6:
            for event in events:
                event["ts"] = round(event["ts"] + lap_us, 3)
                args = event.get("args", {})
                args |= {key: args[key] + _LAP_IDS for key in _IDS if args.get(key)}
            for step in steps:
                step["name"] = f"ProfilerStep#{int(step['name'][13:]) + len(steps)}"
            lap = msgspec.json.format(msgspec.json.encode(events), indent=0)  # with spaces
            file.write(separator + lap[1:-1])
            separator = b","
        file.write(b"]}")
    return path


def _one_file(folder: Path) -> None:
    small = usage_of(*KINESTREAM, "report", _write(folder / "trace.json", 100))
    ours = usage_of(*KINESTREAM, "report", path := _write(folder / "trace.json", 1000))
    peer = usage_of(sys.executable, "-c", _LOAD, path)
    peer_s, peer_mb = ("json.load", peer.cpu_s), ("json.load", peer.peak_mb)
    show("report of 1 GB, CPU time", ours.cpu_s, "s", peer_s, at_most=peer.cpu_s)
    show("  its peak memory", ours.peak_mb, "MB", peer_mb, at_most=500)
    show("  its CPU time, against that for 100 MB", ours.cpu_s / small.cpu_s, "x", at_most=11)
    options = "--speed", "max", "--listen", "127.0.0.1:0", "--trace-dir", folder / "out"
    replay = usage_of(*KINESTREAM, "replay", path, *options)
    show("replay of 1 GB, CPU time", replay.cpu_s, "s", peer_s)
    show("  its peak memory", replay.peak_mb, "MB", peer_mb)


def _many_files(folder: Path) -> None:
    for rank in range(_RANKS):
        _write(folder / f"rank{rank}.json", 1000 // _RANKS, rank)
    ours_s = usage_of(*KINESTREAM, "report", folder).wall_s
    hta_s = usage_of(sys.executable, "-c", _HTA, folder).wall_s
    show(f"report of 1 GB in {_RANKS} files", ours_s, "s", ("HTA", hta_s), at_most=hta_s / 3)


def replay_cost() -> None:
    for measure in (_one_file, _many_files):
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder))
