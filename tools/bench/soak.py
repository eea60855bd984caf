"""Usage: python -m kinestream.tools.bench.soak STAND_IN_LIBCUPTI [MINUTES]

One agent with its defaults, under a simulated load and every fault in turn. Exits with 1 if a
check fails. The load is fitted to the machine, so a slower one takes longer over the same
activities. A run that MINUTES cuts short is held to a share of them.
"""

import contextlib
import glob
import gzip
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...sinks.chrome.ownership import SUFFIX
from .clients import watch
from .faults import Machine, stalled_viewer
from .harness import LOAD, Job, Served, served

ACTIVITIES, LEAST_MINUTES, MOST_MINUTES = 500_000_000, 24, 90
CORE_SHARE = 0.6  # for the steady load; the faults need the rest
FRESH_NAMES = 50  # in each step, and there are ten a second
Check = tuple[str, bool]


class FileCount:
    """Reads each finished file's count before retention deletes it."""

    def __init__(self, folder: Path) -> None:
        self.activities = 0
        self._folder, self._seen = folder, set[tuple[Path, int]]()

    def update(self) -> None:
        # Path.glob raises if retention removes a folder that it is about to list.
        for name in glob.glob(f"job-*/**/*{SUFFIX}", root_dir=self._folder, recursive=True):
            path = self._folder / name
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                status = os.fstat(file.fileno())
                if (path, status.st_mtime_ns) not in self._seen:
                    self._seen.add((path, status.st_mtime_ns))
                    file.seek(max(status.st_size - 8192, 0))
                    tail = file.read()
                    footer = gzip.decompress(tail[tail.rindex(b"\x1f\x8b\x08\0\0\0\0\0") :])
                    self.activities += json.loads(b"{" + footer[3:])["kinestream_counts"][
                        "activities"
                    ]


class Soak:
    def __init__(self, agent: Served, machine: Machine, standin: str, rate: int) -> None:
        self.made, self._rate = 0, rate
        self.samples: list[tuple[float, int, int]] = []  # megabytes, threads, open files
        self.files = FileCount(agent.folder)
        self._agent, self._machine, self._standin = agent, machine, standin

    def job(self) -> contextlib.AbstractContextManager[Job]:
        environment = self._machine.environment | {"KINESTREAM_LIBCUPTI": self._standin}
        return self._agent.attach(*LOAD, **environment)

    def _passing_job(self) -> int:
        with self.job() as job:
            return int(job.ask(rate=20_000, seconds=8, fresh_names=5)["made"])

    def minute(self, job: Job, number: int) -> None:
        agent, machine = self._agent, self._machine
        # Each minute uses up more ids than are left, so there is a wrap in each but the first.
        ids_left = 10**6 * bool(number)
        job.tell(rate=self._rate, seconds=60, fresh_names=FRESH_NAMES, ids_left=ids_left)
        with contextlib.ExitStack() as stack:
            for route in ("view", "view", "ws"):
                stack.enter_context(stalled_viewer(agent, route))
            passing = stack.enter_context(ThreadPoolExecutor(1)).submit(self._passing_job)
            time.sleep(20)
            if number % 4 == 1:
                machine.fill_disk(10)
            elif number % 4 == 2:
                machine.step_clock(3600 if number % 8 == 2 else -2)
            time.sleep(15)
        self.files.update()
        self.made += job.answer()["made"] + passing.result()
        open_files = len(os.listdir(f"/proc/{agent.process.pid}/fd"))
        self.samples.append((agent.megabytes("VmRSS"), agent.status("Threads"), open_files))
        self.files.update()
        print(
            f"minute {number + 1}: {self.made:,} made;",
            *map(round, self.samples[-1]),
            "(MB, threads, files);",
            dict(agent.dropped()),
            flush=True,
        )

    def _phase(self, job: Job, rate: float, seconds: float) -> tuple[float, Counter[str]]:
        """The rate that was made, and what was dropped."""
        before, told = self._agent.dropped(), job.ask(rate=rate, seconds=seconds)
        self._agent.settle()
        self.made += told["made"]
        self.files.update()
        return told["made"] * 1e9 / told["wall_ns"], self._agent.dropped() - before

    def overload(self, job: Job) -> Iterator[Check]:
        before_s = self._agent.cpu_seconds()
        self._phase(job, self._rate, 10)
        sustainable = 10 * self._rate / (self._agent.cpu_seconds() - before_s)
        rate, dropped = self._phase(job, 1.3 * sustainable, 15)
        is_exact = all(why.startswith("sink:trace") for why in dropped)
        yield (
            f"at {rate / sustainable:.1f}x ({rate:,.0f}/s), only traces go: {dict(dropped)}",
            is_exact,
        )
        with self.job() as second:
            second.tell(rate=1.5 * sustainable, seconds=15)
            rate, dropped = self._phase(job, 1.5 * sustainable, 15)
            told = second.answer()
            self.made += told["made"]
        rate += told["made"] * 1e9 / told["wall_ns"]
        self._agent.settle()
        yield (
            f"at {rate / sustainable:.1f}x ({rate:,.0f}/s), it sheds visibly: {dict(dropped)}",
            bool(dropped),
        )
        rate, dropped = self._phase(job, self._rate, 15)
        yield f"at {rate:,.0f}/s again, it drops nothing: {dict(dropped)}", not dropped

    def flatness(self) -> Iterator[Check]:
        quarter = max(len(self.samples) // 4, 1)
        for at, (what, slack) in enumerate((("MB", 15), ("threads", 2), ("open files", 2))):
            values = [sample[at] for sample in self.samples]
            early, late = map(statistics.median, (values[quarter : 2 * quarter], values[-quarter:]))
            yield (
                f"{what}: {early:.0f} in the second quarter, {late:.0f} in the last",
                late <= early + slack,
            )
        yield f"peak memory {self._agent.megabytes():.0f} MB", self._agent.megabytes() < 400

    def accounts(self) -> Iterator[Check]:
        agent = self._agent
        while agent.metric("processes").total() or agent.metric("queued_activities").total():
            time.sleep(0.5)
        time.sleep(3)  # for the files to be finished
        self.files.update()
        kinds, dropped = (
            agent.metric("activities_total", "kind"),
            agent.metric("dropped_total", "stage"),
        )
        produced, delivered = (
            agent.metric(f"{what}_activities_total", "stage") for what in ("produced", "delivered")
        )
        arrived, lost = (
            kinds.total() - kinds["gpu_user_annotation"],
            dropped["collector"] + dropped["cupti"],
        )
        yield (
            f"made {self.made:,} = counted {arrived:,} + dropped {lost:,}",
            self.made == arrived + lost,
        )
        for stage, count in produced.items():
            text = f"{stage}: {count:,} = {delivered[stage]:,} delivered + {dropped[stage]:,}"
            yield text, count == delivered[stage] + dropped[stage] == kinds.total()
        written, refused = self.files.activities, dropped["trace_file"]
        yield (
            f"in files {written:,} + refused by the disk {refused:,}",
            written + refused == delivered["sink:trace"],
        )


def _steady_rate(standin: str) -> int:
    """What takes CORE_SHARE of another agent. Larger batches are cheaper, so it is approached."""
    rate = 100_000.0
    with served() as agent, agent.attach(*LOAD, KINESTREAM_LIBCUPTI=standin) as job:
        watch(agent)
        for _ in range(5):
            before_s = agent.cpu_seconds()
            job.ask(rate=rate, seconds=6, fresh_names=FRESH_NAMES)
            agent.settle()
            rate *= CORE_SHARE * 6 / (agent.cpu_seconds() - before_s)
    return min(int(round(rate, -3)), math.ceil(ACTIVITIES / LEAST_MINUTES / 60))


def _checks(standin: str, rate: int, minutes: int, activities: float) -> Iterator[Check]:
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(Path(folder))
        with served(environment=machine.environment) as agent:
            soak = Soak(agent, machine, standin, rate)
            watch(agent)
            with soak.job() as job:
                for number in range(minutes):
                    soak.minute(job, number)
                yield f"{soak.made:,} activities", soak.made >= activities
                yield from soak.flatness()
                dropped = agent.dropped()
                # Traces may give way on a slow machine. The answers and the metrics may not.
                is_exact = all(
                    why.startswith(("viewer", "trace_file", "sink:trace")) for why in dropped
                )
                yield f"metrics have missed nothing; dropped: {dict(dropped)}", is_exact
                work, unlinked = (
                    agent.metric(f"{one}gpu_activities_total").total() for one in ("", "unlinked_")
                )
                opless = unlinked <= 600 * minutes * (FRESH_NAMES + 4)  # those launched in no op
                yield f"{work - unlinked:,} kernels linked, across {minutes - 1} wraps", opless
                yield from soak.overload(job)
            yield from soak.accounts()
            peak, now = agent.megabytes(), agent.megabytes("VmRSS")
            yield f"{now:.0f} MB after the overload, whose peak was {peak:.0f}", now < 400
        errors = [line for line in agent.log if "Traceback" in line or " failed" in line]
        yield (
            f"it ends with status {agent.process.returncode} {errors}",
            not (agent.process.returncode or errors),
        )


def main() -> None:
    print("GPU activity, the full disk and the steps of the clock are simulated.")
    rate = _steady_rate(sys.argv[1])
    needed = math.ceil(ACTIVITIES / rate / 60)
    minutes = int(sys.argv[2]) if sys.argv[2:] else needed
    if minutes > MOST_MINUTES:
        sys.exit(f"{minutes} minutes at {rate:,}/s are over the limit of {MOST_MINUTES}.")
    print(f"{rate:,} activities a second for {minutes} minutes", flush=True)
    has_failed = False
    for text, holds in _checks(sys.argv[1], rate, minutes, ACTIVITIES * min(minutes / needed, 1)):
        print("ok    " if holds else "FAILED", text, flush=True)
        has_failed |= not holds
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
