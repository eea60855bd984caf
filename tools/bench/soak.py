"""Usage: python -m kinestream.tools.bench.soak STAND_IN_LIBCUPTI [MINUTES]

One agent with its defaults, under a simulated load and every fault in turn. Exits with 1 if a
check fails. The load is fitted to the machine, so a slower one takes longer over the same
activities. A run that MINUTES cuts short is held to a share of them.
"""

import contextlib
import gzip
import json
import math
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...sinks.chrome.ownership import SUFFIX
from ...stream.config.settings import Config
from ...stream.wire.store.names import STORE_FOLDER
from .clients import watch
from .faults import Machine, stalled_request, stalled_viewer
from .file_count import FileCount
from .harness import KINESTREAM, LOAD, Job, Served, served

ACTIVITIES, LEAST_MINUTES, MOST_MINUTES = 500_000_000, 24, 90
CORE_SHARE = 0.6  # for the steady load; the faults need the rest
FRESH_NAMES = 50  # in each step, and there are ten a second
Check = tuple[str, bool]


class Soak:
    def __init__(self, agent: Served, machine: Machine, standin: str, rate: int) -> None:
        self.made, self._rate = 0, rate
        self.samples: list[tuple[float, int, int]] = []  # megabytes, threads, open files
        self.statuses = Counter[str]()  # of the stalled requests
        self.failures = 0  # rounds in which every stage has raised
        self.files = FileCount(agent.folder)
        self._agent, self._machine, self._standin = agent, machine, standin

    def job(self) -> contextlib.AbstractContextManager[Job]:
        environment = self._machine.environment | {"KINESTREAM_LIBCUPTI": self._standin}
        return self._agent.attach(*LOAD, **environment)

    def _passing_job(self) -> int:
        with self.job() as job:
            return int(job.ask(rate=20_000, seconds=8, fresh_names=5)["made"])

    def kill(self) -> Iterator[Check]:
        """Replace the agent under a job. The accounts then go on from the new agent's counters."""
        agent, rate = self._agent, self._rate // 2
        with self.job() as job:
            job.tell(rate=rate, seconds=16)
            time.sleep(8)
            agent.process.send_signal(signal.SIGSTOP)  # so that it is sure to hold something
            time.sleep(1)
            agent.stop(signal.SIGKILL)
            agent.start()
            made = job.answer()["made"]
        self._wait_for_files()
        written = 0
        for path in agent.folder.glob(f"job-*/**/*{SUFFIX}"):
            with gzip.open(path) as file:
                written += sum(b'"ph":"X"' in line and b'"gpu_user_' not in line for line in file)
        missing = made - written - agent.dropped().total()
        start_s, end_s = (
            agent.metric(f"uncounted_loss_{end}_timestamp_seconds", "reason")["died"]
            for end in ("start", "end")
        )
        yield (
            f"a killed agent loses {missing:,} activities, or {missing / rate:.1f} s, "
            f"and the next declares {end_s - start_s} s",
            0 < missing <= rate * (end_s - start_s),
        )
        self.made = sum(self._arrived_and_lost())
        self.files.activities = agent.metric("delivered_activities_total", "stage")["sink:trace"]

    def _stall_requests(self, stack: contextlib.ExitStack) -> None:
        for route in ["trace"] * 8 + ["metrics"] * 50:
            end_ns = time.time_ns() + (self._machine.offset_s - 1) * 10**9
            query = f"?start_ns={end_ns - 10**9 // 2}&end_ns={end_ns}" * (route == "trace")
            status, connection = stalled_request(self._agent, route + query)
            stack.enter_context(connection)
            self.statuses[f"{route} {status}"] += 1
            time.sleep(0.1)

    def minute(self, job: Job, number: int) -> None:
        agent, machine = self._agent, self._machine
        # Each minute uses up more ids than are left, so there is a wrap in each but the first.
        ids_left = 10**6 * bool(number)
        job.tell(rate=self._rate, seconds=60, fresh_names=FRESH_NAMES, ids_left=ids_left)
        with contextlib.ExitStack() as stack:
            for route in ("view", "view", "ws"):
                stack.enter_context(stalled_viewer(agent, route))
            passing = stack.enter_context(ThreadPoolExecutor(1)).submit(self._passing_job)
            time.sleep(10)
            self._stall_requests(stack)
            if number % 4 == 1:
                machine.fill_disk(10)
            elif number % 4 == 2:
                machine.step_clock(3600 if number % 8 == 2 else -2)
            elif number % 4 == 3:
                agent.process.send_signal(signal.SIGUSR1)
                self.failures += 1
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
        is_exact = all(why.startswith(("sink:trace", "sink:store")) for why in dropped)
        yield (
            f"at {rate / sustainable:.1f}x ({rate:,.0f}/s), only files give way: {dict(dropped)}",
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

    def _wait_for_files(self) -> None:
        agent = self._agent
        while agent.metric("processes").total() or agent.metric("queued_activities").total():
            time.sleep(0.5)
        time.sleep(3)
        self.files.update()

    def _arrived_and_lost(self) -> tuple[int, int]:
        kinds, dropped = self._agent.metric("activities_total", "kind"), self._agent.dropped()
        before_the_sinks = "collector", "cupti", "agent decode_failed", "agent link_failed"
        lost = sum(count for why, count in dropped.items() if why.startswith(before_the_sinks))
        return kinds.total() - kinds["gpu_user_annotation"], lost

    def accounts(self) -> Iterator[Check]:
        self._wait_for_files()
        agent, (arrived, lost) = self._agent, self._arrived_and_lost()
        kinds = agent.metric("activities_total", "kind")
        dropped = agent.metric("dropped_total", "stage")
        produced, delivered = (
            agent.metric(f"{what}_activities_total", "stage") for what in ("produced", "delivered")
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
        report = [*KINESTREAM, "report", str(agent.folder / STORE_FOLDER), "--json"]
        stored = json.loads(subprocess.check_output(report))
        megabytes = sum(one.stat().st_size for one in agent.folder.glob("store/*/*")) / 1e6
        # A killed agent's share is in it too, and not what the analysis raised on.
        missing = kinds.total() - agent.dropped()["agent analysis_failed"] - stored["activities"]
        is_whole = all(one["reason"] != "damaged_file" for one in stored["dropped"])
        yield (
            f"the store has {megabytes:,.0f} MB, and digests of {stored['activities']:,}",
            megabytes <= Config.store_mb and missing <= dropped["sink:store"] and is_whole,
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
        observer = "--observer", f"{__package__}.raising:observer"
        with served(*observer, environment=machine.environment) as agent:
            soak = Soak(agent, machine, standin, rate)
            yield from soak.kill()
            cut_short = agent.dropped()  # by the kill, which has its own check
            watch(agent)
            with soak.job() as job:
                for number in range(minutes):
                    soak.minute(job, number)
                yield f"{soak.made:,} activities", soak.made >= activities
                yield from soak.flatness()
                dropped = agent.dropped() - cut_short
                # Traces may give way on a slow machine. The answers and the metrics may not.
                allowed = (
                    "viewer",
                    "trace_file",
                    "sink:trace",
                    "store",
                    "sink:store",
                    "agent",
                    "sink:websocket sink_failed",
                )
                is_exact = all(why.startswith(allowed) for why in dropped)
                yield f"metrics miss only what a stage raised on: {dict(dropped)}", is_exact
                yield (
                    f"stalled requests were answered with {dict(soak.statuses)}",
                    soak.statuses["metrics 200"] == 50 * minutes and soak.statuses["trace 200"] > 0,
                )
                work, unlinked = (
                    agent.metric(f"{one}gpu_activities_total").total() for one in ("", "unlinked_")
                )
                # Those launched in no op, and those whose op a failed stage has forgotten.
                opless = unlinked <= 600 * minutes * (FRESH_NAMES + 4) + soak.failures * rate / 6
                yield f"{work - unlinked:,} kernels linked, across {minutes - 1} wraps", opless
                yield from soak.overload(job)
            yield from soak.accounts()
            peak, now = agent.megabytes(), agent.megabytes("VmRSS")
            yield f"{now:.0f} MB after the overload, whose peak was {peak:.0f}", now < 400
        errors = [line for line in agent.log if re.search("Traceback|internal error| failed", line)]
        planted = [line for line in errors if "raised by the soak" in line]
        yield (
            f"{len(planted)} planted failures were reported",
            len(planted) >= 5 * bool(soak.failures),
        )
        errors = [line for line in errors if line not in planted]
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
