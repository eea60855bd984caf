"""Runs the benchmark jobs, alone or under a real agent."""

import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

KINESTREAM = [sys.executable, "-m", "kinestream"]
RELEASED = "9208900"  # the commit that the agent's own cost is compared with
JOBS = [sys.executable, "-m", f"{__package__}.jobs"]
LOAD = [sys.executable, "-m", f"{__package__}.load"]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3f}" if value < 2 else f"{value:.1f}"


@dataclass(frozen=True)
class Result:
    measure: str
    ours: float
    unit: str
    peer: str = ""
    peers: float | None = None
    note: str = ""
    target: tuple[str, bool] | None = None  # in words, and whether it is met

    def __str__(self) -> str:
        parts = [f"{self.measure:<56}{_figure(self.ours):>10} {self.unit:<5}"]
        if self.peers:
            parts.append(f"{self.ours / self.peers:.3g}x {self.peer} ({_figure(self.peers)})")
        if self.target:
            parts.append(f"[{'met' if self.target[1] else 'MISSED'}: {self.target[0]}]")
        return "  ".join([*parts, self.note]).rstrip()


def alone(*job: str) -> Any:
    return json.loads(subprocess.run([*JOBS, *job], check=True, capture_output=True).stdout)


class Bench:
    """What the groups share. A peer is measured once, when it is first needed."""

    def __init__(self, standin: str) -> None:
        self.standin = standin
        self.peer = functools.cache(alone)

    @functools.cached_property
    def released(self) -> list[str]:
        """The `kinestream` command of the released commit, built from this repository."""
        root = Path(__file__).parents[2]
        if not (folder := root / "build" / RELEASED).exists():
            with tempfile.TemporaryDirectory() as source:
                subprocess.run(["git", "clone", "-q", root, source], check=True)
                subprocess.run(["git", "-C", source, "checkout", "-q", RELEASED], check=True)
                pip = sys.executable, "-m", "pip", "install", "-q", "--no-deps"
                subprocess.run([*pip, "--target", folder, source], check=True)
        boot = f"import sys; sys.path.insert(0, {str(folder)!r}); import kinestream.__main__"
        return [sys.executable, "-c", boot]


class Job:
    """It prints a line of JSON for each line that it is sent."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stdin and process.stdout
        self.process, self._stdin, self._stdout = process, process.stdin, process.stdout

    def tell(self, **request: object) -> None:
        print(json.dumps(request), file=self._stdin, flush=True)

    def answer(self) -> Any:
        return json.loads(self._stdout.readline())

    def ask(self, **request: object) -> Any:
        self.tell(**request)
        return self.answer()


@contextlib.contextmanager
def started(*command: object, **environment: str) -> Iterator[Job]:
    pipe, words = subprocess.PIPE, list(map(str, command))
    variables = os.environ | environment
    with subprocess.Popen(words, stdin=pipe, stdout=pipe, text=True, env=variables) as process:
        yield Job(process)


class Served:
    """A running `kinestream serve`."""

    def __init__(
        self, program: list[str], command: list[str], variables: dict[str, str], folder: Path
    ) -> None:
        self.folder, self.log, self._program = folder, list[str](), program
        self._command, self._variables = command, variables

    def start(self) -> None:
        process = subprocess.Popen(
            self._command, stderr=subprocess.PIPE, text=True, env=self._variables
        )
        self.process = process
        assert process.stderr
        if not (found := re.search(r"http://\S+", first := process.stderr.readline())):
            raise RuntimeError(f"the agent did not start: {first}{process.stderr.read()}")
        self.url = found[0]
        self._reader = threading.Thread(target=self.log.extend, args=(process.stderr,))
        self._reader.start()
        self.scrape()

    def stop(self, number: int = signal.SIGTERM) -> None:
        self.process.send_signal(number)
        self.process.wait()
        self._reader.join()

    def attach(self, *job: str, **environment: str) -> contextlib.AbstractContextManager[Job]:
        socket = self.folder / "socket"
        return started(*self._program, "run", "--attach", socket, "--", *job, **environment)

    def cpu_seconds(self) -> float:
        return time.clock_gettime(~self.process.pid << 3 | 2)  # as clock_getcpuclockid makes it

    def status(self, key: str) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition(f"\n{key}:")[2].split()[0])

    def megabytes(self, key: str = "VmHWM") -> float:
        return self.status(key) * 1024 / 1e6

    def scrape(self) -> str:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.url}metrics", timeout=60) as reply:
            return str(reply.read().decode())

    def metric(self, name: str, *labels: str) -> Counter[str]:
        return Counter({key: round(value) for key, value in self.values(name, *labels).items()})

    def values(self, name: str, *labels: str) -> dict[str, float]:
        """Its values, summed by these labels."""
        lines = [one for one in self.scrape().splitlines() if one.startswith(f"kinestream_{name}")]
        sums = defaultdict[str, float](float)
        for family in text_string_to_metric_families("\n".join(lines)):
            for one in family.samples:
                key = " ".join(one.labels[label] for label in labels)
                sums[key] += one.value
        return sums

    def dropped(self) -> Counter[str]:
        return +self.metric("dropped_total", "stage", "reason")

    def settle(self) -> None:
        """Wait until it has nothing left to do."""
        while True:
            before_s = self.cpu_seconds()
            time.sleep(0.3)
            if self.cpu_seconds() - before_s < 0.05:
                return


@contextlib.contextmanager
def served(
    *options: object,
    one_core: bool = False,
    environment: dict[str, str] | None = None,
    program: list[str] = KINESTREAM,
    budget: float | str | None = "none",
) -> Iterator[Served]:
    """It records every op, unless `budget` says otherwise. With None it has its default."""
    pinning = ["taskset", "-c", max(os.sched_getaffinity(0))] * one_core
    # As a variable, which a release with no such option ignores.
    variables = os.environ | {"KINESTREAM_BUDGET": str(budget or "")} | (environment or {})
    with tempfile.TemporaryDirectory() as name:
        places = "--socket", f"{name}/socket", "--trace-dir", name, "--listen", "127.0.0.1:0"
        command = [*pinning, *program, "serve", *places, *options]
        (agent := Served(program, list(map(str, command)), variables, Path(name))).start()
        try:
            yield agent
        finally:
            agent.stop()
