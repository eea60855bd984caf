"""Runs the benchmark jobs, alone or under a real agent."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...sources.procfs import stat_fields

_JOBS = [sys.executable, "-m", f"{__package__}.jobs"]


@dataclass(frozen=True)
class Result:
    measure: str
    ours: float
    unit: str
    peer: str = ""
    peers: float | None = None
    note: str = ""

    def __str__(self) -> str:
        beside = (
            f"{self.ours / self.peers:6.2f}x {self.peer} ({self.peers:,.0f})" if self.peers else ""
        )
        return f"{self.measure:<46}{self.ours:>11,.0f} {self.unit:<4}{beside}  {self.note}".rstrip()


def alone(*job: str) -> Any:
    return json.loads(subprocess.run([*_JOBS, *job], check=True, capture_output=True).stdout)


class Profiled:
    """A job under `kinestream run`. It prints a line of JSON for each line that it is sent."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process = process
        self._stdin, self._stdout, self._stderr = process.stdin, process.stdout, process.stderr
        self.url = self._stderr.readline().split()[-1]

    def ask(self, request: str = "") -> Any:
        print(request, file=self._stdin, flush=True)
        return json.loads(self._stdout.readline())

    def agent_cpu_seconds(self) -> float:
        pid = self._process.pid
        children = map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
        agent = next(child for child in children if os.getsid(child) == child)
        fields = stat_fields(agent)
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def finish(self) -> str:
        """Returns what was dropped, in the words of the closing summary."""
        self._stdin.close()
        found = re.search("dropped: .*", said := self._stderr.read())
        if self._process.wait() or not found:
            raise RuntimeError(f"the benchmark job failed:\n{said}")
        return found[0]


@contextlib.contextmanager
def profiled(*job: str, **environment: str) -> Iterator[Profiled]:
    with tempfile.TemporaryDirectory() as folder:
        options = ["--listen", "127.0.0.1:0", "--trace-dir", folder]
        command = [sys.executable, "-m", "kinestream", "run", *options, "--", *_JOBS, *job]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, env=os.environ | environment
        ) as process:
            yield Profiled(process)
