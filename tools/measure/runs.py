"""Runs the workloads alone, under kinestream and under torch.profiler."""

import gzip
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from ...stream.model.catalog import CAPTURE_FIELD
from ...stream.model.errors import KinestreamError, describe
from ...stream.model.kinds import GPU_WORK
from ..diagnosis import run_unprofiled

WORKLOADS = Path(__file__).with_name("workloads.py")
_GPU_WORK = {kind.label for kind in GPU_WORK}
Seen = Counter[tuple[str, str | None]]  # each kernel with its op; with no GPU, each op


class Timing(msgspec.Struct):
    """What `workloads.py time` prints."""

    torch: str
    gpu: str | None
    step_s: dict[str, float]
    has_dropped: bool = False


def _run(*command: object) -> subprocess.CompletedProcess[str]:
    try:
        done = run_unprofiled(*command)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KinestreamError(f"cannot run {command[0]}: {describe(error)}") from None
    lines = done.stderr.splitlines()
    if done.returncode:
        last = [line for line in lines if not line.startswith("kinestream: ")] or lines or [""]
        raise KinestreamError(
            f"the workloads failed: {last[-1]}; name a Python that has PyTorch with --python"
        )
    if blind := [line for line in lines if "no PyTorch ops" in line]:
        raise KinestreamError(blind[0].rpartition("warning: ")[2])
    return done


def _profiled(folder: str, *options: str) -> list[str]:
    places = "--listen", "127.0.0.1:0", "--trace-dir", folder, "--keep-mb", "256"
    return [sys.executable, "-m", "kinestream", "run", *places, *options, "--"]


def timed(
    python: str, names: Sequence[str], seconds: float, options: Sequence[str] | None
) -> Timing:
    """With None for the options, the workloads run without kinestream."""
    with tempfile.TemporaryDirectory() as folder:
        prefix = [] if options is None else _profiled(folder, *options)
        done = _run(*prefix, python, WORKLOADS, "time", seconds, *names)
    timing = msgspec.json.decode(done.stdout.splitlines()[-1], type=Timing)
    timing.has_dropped = bool(prefix) and "dropped: nothing" not in done.stderr
    return timing


def traced(python: str, names: Sequence[str]) -> tuple[list[Any], list[Any]]:
    """The events of one step of each workload: ours, and torch.profiler's."""
    with tempfile.TemporaryDirectory() as folder:
        _run(python, WORKLOADS, "trace", peer := Path(folder, "peer.json"), *names)
        profiled = _profiled(folder, "--roll-seconds", "1e8", "--budget", "none")
        _run(*profiled, python, WORKLOADS, "trace", "-", *names)
        files = (gzip.decompress(path.read_bytes()) for path in Path(folder).glob("*/*.gz"))
        ours = [event for file in files for event in msgspec.json.decode(file)["traceEvents"]]
        return ours, msgspec.json.decode(peer.read_bytes())["traceEvents"]


def _op_of(arguments: dict[str, Any], ops: dict[int, str]) -> str | None:
    is_captured = arguments.get(CAPTURE_FIELD)
    return arguments.get("Op name") if is_captured else ops.get(arguments.get("External id", 0))


def seen_in(events: list[Any], name: str) -> Seen:
    """What one workload did, by what can be compared between profilers."""
    wanted = "user_annotation", f"measured {name}"
    span = next((event for event in events if (event.get("cat"), event["name"]) == wanted), None)
    ops, work = {}, []
    for event in events:
        if span and 0 <= event.get("ts", -1) - span["ts"] < span["dur"]:
            if event.get("cat") == "cpu_op":
                ops[event["args"]["External id"]] = event["name"]
            elif event.get("cat") in _GPU_WORK:
                work.append(event)
    if work:
        return Counter((event["name"], _op_of(event["args"], ops)) for event in work)
    return Counter((op, None) for op in ops.values())
