"""A real `kinestream serve`, its jobs, and what it uses."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from .programs import KINESTREAM, Job, started


class Agent:
    def __init__(self, command: list[str], variables: dict[str, str], folder: Path) -> None:
        self.folder, self.log, self._jobs = folder, list[str](), list[Job]()
        self._command, self._variables = command, variables

    def start(self, *options: str) -> None:
        self._cpu_s: dict[int, float] = {}
        self.process = process = subprocess.Popen(
            [*self._command, *options], stderr=subprocess.PIPE, text=True, env=self._variables
        )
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

    @contextlib.contextmanager
    def attach(self, command: list[str], **variables: str) -> Iterator[Job]:
        run = *KINESTREAM, "run", "--attach", f"{self.folder}/socket", "--"
        with started([*run, *command], variables) as job:
            self._jobs.append(job)
            yield job
            self._jobs.remove(job)

    def cost_ns(self, function: str = "train", **arguments: float) -> float:
        """Its CPU time for each activity, while all of its loads run this function."""
        before_s = self.cpu_seconds()
        for job in self._jobs:
            job.tell(function, **arguments)
        activities = sum(job.made().activities for job in self._jobs)
        self.settle()
        return (self.cpu_seconds() - before_s) * 1e9 / activities

    def settle(self) -> None:
        """Wait until it has nothing left to do."""
        while True:
            before_s = self.cpu_seconds()
            time.sleep(0.3)
            if self.cpu_seconds() - before_s < 0.05:
                return

    def cpu_seconds(self) -> float:
        """With its workers', also after they have ended."""
        for pid in self._pids():
            with contextlib.suppress(OSError):
                self._cpu_s[pid] = time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid does
        return sum(self._cpu_s.values())

    def _pids(self) -> list[int]:
        """Its own and its workers'."""
        pids = [self.process.pid]
        for children in Path(f"/proc/{self.process.pid}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                for pid in children.read_text().split():
                    if b"agent.worker" in Path(f"/proc/{pid}/cmdline").read_bytes():
                        pids.append(int(pid))
        return pids

    @property
    def workers(self) -> int:
        return len(self._pids()) - 1

    def status(self, key: str, file: str = "status") -> int:
        """Summed with its workers'."""
        total = 0
        for pid in self._pids():
            with contextlib.suppress(OSError, IndexError):  # it has just ended
                text = Path(f"/proc/{pid}/{file}").read_text()
                total += int(text.partition(f"\n{key}:")[2].split()[0])
        return total

    def megabytes(self, key: str = "VmHWM") -> float:
        return self.status(key) * 1024 / 1e6

    def slot_megabytes(self) -> float:
        """The files in memory that it shares with its workers, which no process counts."""
        size = 0
        for path in Path(f"/proc/{self.process.pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                size += path.stat().st_size * os.readlink(path).startswith("/memfd:")
        return size / 1e6

    def scrape(self) -> str:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.url}metrics", timeout=60) as reply:
            return str(reply.read().decode())

    def values(self, metric: str, *labels: str) -> dict[str, float]:
        """Summed by these labels. With none, the key is empty."""
        lines = re.findall(f"^kinestream_{metric}.*", self.scrape(), re.MULTILINE)
        sums = defaultdict[str, float](float)
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                sums[" ".join(sample.labels[label] for label in labels)] += sample.value
        return sums

    def counts(self, metric: str, *labels: str) -> Counter[str]:
        return Counter({key: round(value) for key, value in self.values(metric, *labels).items()})

    def total(self, metric: str) -> int:
        return self.counts(metric).total()

    def dropped(self) -> Counter[str]:
        return +self.counts("dropped_total", "stage", "reason")


@contextlib.contextmanager
def served(
    *options: object,
    one_core: bool = False,
    environment: dict[str, str] | None = None,
    budget: float | str | None = "none",
    command: list[str] | None = None,
) -> Iterator[Agent]:
    """It records every op, unless `budget` says otherwise. With None it has its default."""
    pinning = ["taskset", "-c", max(os.sched_getaffinity(0))] if one_core else []
    options += (f"--budget={budget}",) if budget else ()
    with tempfile.TemporaryDirectory() as folder:
        places = "--socket", f"{folder}/socket", "--trace-dir", folder, "--listen", "127.0.0.1:0"
        words = [*pinning, *(command or KINESTREAM), "serve", *places, *options]
        agent = Agent(list(map(str, words)), os.environ | (environment or {}), Path(folder))
        agent.start()
        try:
            yield agent
        finally:
            agent.stop()
