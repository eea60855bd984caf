"""Time and memory of replaying large files, beside those of merely loading them with `json`."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...sources.simulator import simulated_events
from .harness import Bench, Result

_LAP_US = 10_000_000
_LAP_IDS = 100_000


def _write(path: Path, megabytes: int) -> None:
    events, lap = [event for event in simulated_events() if event["ph"] == "X"], 0
    with path.open("w") as file:
        while file.tell() < megabytes * 10**6:
            for event in events:
                event["ts"] += _LAP_US
                for key in ("External id", "correlation"):
                    if event["args"].get(key):
                        event["args"][key] += _LAP_IDS
            file.write(("," if lap else "[") + json.dumps(events)[1:-1])
            lap += 1
        file.write("]")


def _cost(*arguments: object) -> tuple[float, float]:
    """CPU seconds and peak megabytes."""
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"{process.args!r} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def replay_cost(_: Bench) -> Iterator[Result]:
    for megabytes in (250, 1000):
        with tempfile.TemporaryDirectory() as folder:
            _write(path := Path(folder, "trace.json"), megabytes)
            options = "--speed", "max", "--listen", "127.0.0.1:0", "--trace-dir", f"{folder}/out"
            ours = _cost("-m", "kinestream", "replay", path, *options)
            peers = _cost("-c", "import json, sys; json.load(open(sys.argv[1]))", path)
        for at, (what, unit) in enumerate((("CPU time", "s"), ("peak memory", "MB"))):
            yield Result(
                f"replay of {megabytes:,} MB, {what}", ours[at], unit, "json.load", peers[at]
            )
