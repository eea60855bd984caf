"""Usage: python -m kinestream.tools.bench.soak STAND_IN_LIBCUPTI [MINUTES]

One agent with its defaults, under a simulated load and every fault in turn. Exits with 1 if a
check fails. The load is fitted to the machine, so a slower one takes longer over the same
activities. A run that MINUTES cuts short is held to a share of them.
"""

import contextlib
import gzip
import math
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from ... import report
from ...stream.config.settings import Config
from .agents import Agent, served
from .clients import stalled_request, stalled_viewer, watch
from .faults import Machine
from .figures import check, failed_checks
from .file_count import FINISHED, FileCount
from .programs import LOAD, Job

ACTIVITIES, LEAST_MINUTES, MOST_MINUTES = 500_000_000, 24, 90
CORE_SHARE = 0.6  # for the steady load; the faults need the rest
FRESH_NAMES = 50  # in each step, and there are ten a second
_MOST_GROWTH = {"MB": 15, "threads": 2, "open files": 2}
_FILE_QUEUES = "sink:trace", "sink:store"
# Traces may give way on a slow machine. The answers and the metrics may not.
_MAY_DROP = *_FILE_QUEUES, "trace_file", "store", "viewer", "agent", "sink:websocket sink_failed"


class Soak:
    def __init__(self, agent: Agent, machine: Machine, rate: int) -> None:
        self._agent, self._machine, self._rate = agent, machine, rate
        self._made, self._files = 0, FileCount(agent.folder)
        self._samples = defaultdict[str, list[float]](list)
        self._statuses = Counter[str]()  # of the stalled requests
        self._stored_before, self._peak_mb = 0, 0.0
        self.failures = 0  # rounds in which every stage has raised

    def job(self) -> contextlib.AbstractContextManager[Job]:
        return self._agent.attach(LOAD, **self._machine.environment)

    def kill(self) -> None:
        """Replace an agent under a job, with gapless traces to count. Then start the real one."""
        agent, rate, gapless = self._agent, self._rate // 2, "--write-mb-per-s=none"
        agent.stop()
        agent.start(gapless)
        with self.job() as job:
            job.tell("train", rate=rate, seconds=16)
            time.sleep(8)
            agent.process.send_signal(signal.SIGSTOP)  # so that it is sure to hold something
            time.sleep(1)
            agent.stop(signal.SIGKILL)
            agent.start(gapless)
            made = job.made().activities
        self._wait_for_files()
        written = 0
        for path in agent.folder.glob(FINISHED):
            with gzip.open(path) as file:
                written += sum(b'"ph":"X"' in line and b'"gpu_user_' not in line for line in file)
        lost_s = (made - written - agent.dropped().total()) / rate
        start_s = agent.counts("uncounted_loss_start_timestamp_seconds", "reason")["died"]
        gap_s = agent.counts("uncounted_loss_end_timestamp_seconds", "reason")["died"] - start_s
        check(f"a killed agent loses {lost_s:.1f} s, of {gap_s} s declared", 0 < lost_s <= gap_s)
        agent.stop()
        self._files.update()
        self._files.activities, self._stored_before = (
            0,
            report(agent.folder / "store")["activities"],
        )
        agent.start()

    def _stall_clients(self, stack: contextlib.ExitStack) -> None:
        for route in ("view", "view", "ws"):
            stack.enter_context(stalled_viewer(self._agent, route))
        time.sleep(10)
        for route in ["trace"] * 8 + ["metrics"] * 50:
            end_ns = time.time_ns() + (self._machine.offset_s - 1) * 10**9
            query = f"?start_ns={end_ns - 10**9 // 2}&end_ns={end_ns}" if route == "trace" else ""
            status, connection = stalled_request(self._agent, route + query)
            stack.enter_context(connection)
            self._statuses[f"{route} {status}"] += 1
            time.sleep(0.1)

    def _minute(self, job: Job, number: int) -> None:
        agent, machine = self._agent, self._machine
        # Each minute uses up more ids than are left, so there is a wrap in each but the first.
        ids_left = 10**6 if number else 0
        job.tell("train", rate=self._rate, seconds=60, fresh_names=FRESH_NAMES, ids_left=ids_left)
        with self.job() as passing, contextlib.ExitStack() as stalled:
            passing.tell("train", rate=20_000, seconds=8, fresh_names=5)
            passing.end()
            self._stall_clients(stalled)
            if number % 4 == 1:
                machine.fill_disk(10)
            elif number % 4 == 2:
                machine.step_clock(3600 if number % 8 == 2 else -2)
            elif number % 4 == 3:
                agent.process.send_signal(signal.SIGUSR1)
                self.failures += 1
            time.sleep(15)
            self._made += passing.made().activities
            self._note_peak()
        self._files.update()
        self._made += job.made().activities
        self._note_peak()
        usage = {"MB": round(agent.megabytes("VmRSS")), "threads": agent.status("Threads")}
        usage["open files"] = len(os.listdir(f"/proc/{agent.process.pid}/fd"))
        for what, value in usage.items():
            self._samples[what].append(value)
        self._files.update()
        print(f"minute {number + 1}: {self._made:,} made", usage, dict(agent.dropped()), flush=True)

    def _note_peak(self) -> None:
        """A worker takes its own peak with it when it ends."""
        self._peak_mb = max(self._peak_mb, self._agent.megabytes())

    def steady(self, job: Job, minutes: int, least_activities: float) -> None:
        agent, quarter = self._agent, max(minutes // 4, 1)
        for number in range(minutes):
            self._minute(job, number)
        check(f"{self._made:,} activities", self._made >= least_activities)
        for what, values in self._samples.items():
            early, late = map(statistics.median, (values[quarter : 2 * quarter], values[-quarter:]))
            claim = f"{what}: {early:.0f} in the second quarter, {late:.0f} in the last"
            check(claim, late <= early + _MOST_GROWTH[what])
        check(f"peak memory {self._peak_mb:.0f} MB", self._peak_mb < 400)
        dropped = agent.dropped()
        is_exact = all(why.startswith(_MAY_DROP) for why in dropped)
        check(f"metrics miss only what a stage raised on: {dict(dropped)}", is_exact)
        is_answered = (
            self._statuses["metrics 200"] == 50 * minutes and "trace 200" in self._statuses
        )
        check(f"stalled requests were answered with {dict(self._statuses)}", is_answered)
        unlinked = agent.total("unlinked_gpu_activities_total")
        linked = agent.total("gpu_activities_total") - unlinked
        # Those launched in no op, and those whose op a failed stage has forgotten.
        opless = 600 * minutes * (FRESH_NAMES + 4) + self.failures * self._rate / 6
        check(f"{linked:,} kernels linked, across {minutes - 1} wraps", unlinked <= opless)

    def _phase(self, jobs: list[Job], rate: float, seconds: float) -> tuple[float, dict[str, int]]:
        """The rate that they made together, and what was dropped."""
        before = self._agent.dropped()
        for job in jobs:
            job.tell("train", rate=rate, seconds=seconds)
        made = [job.made() for job in jobs]
        self._agent.settle()
        self._made += sum(part.activities for part in made)
        self._files.update()
        return sum(part.per_second for part in made), dict(self._agent.dropped() - before)

    def overload(self, job: Job) -> None:
        before_s = self._agent.cpu_seconds()
        self._phase([job], self._rate, 10)
        sustainable = 10 * self._rate / (self._agent.cpu_seconds() - before_s)
        rate, dropped = self._phase([job], 1.3 * sustainable, 15)
        is_exact = all(why.startswith(_FILE_QUEUES) for why in dropped)
        check(f"at {rate / sustainable:.1f}x, only files give way: {dropped}", is_exact)
        with self.job() as second:
            rate, dropped = self._phase([job, second], 1.5 * sustainable, 15)
        self._agent.settle()
        check(f"at {rate / sustainable:.1f}x, it sheds visibly: {dropped}", bool(dropped))
        rate, dropped = self._phase([job], self._rate, 15)
        check(f"at {rate:,.0f}/s again, it drops nothing: {dropped}", not dropped)

    def _wait_for_files(self) -> None:
        while self._agent.total("processes") or self._agent.total("queued_activities"):
            time.sleep(0.5)
        time.sleep(3)
        self._files.update()

    def _left_out(self) -> int:
        """Of the trace files, by their budget."""
        left_out, recalled = (
            self._agent.counts(f"{what}_activities_total", "stage")["trace_file"]
            for what in ("left_out", "recalled")
        )
        return left_out - recalled

    def _arrived_and_lost(self) -> tuple[int, int]:
        kinds, dropped = self._agent.counts("activities_total", "kind"), self._agent.dropped()
        before_the_sinks = "collector", "cupti", "agent decode_failed", "agent link_failed"
        lost = sum(count for why, count in dropped.items() if why.startswith(before_the_sinks))
        return kinds.total() - kinds["gpu_user_annotation"], lost

    def accounts(self) -> None:
        self._wait_for_files()
        agent, made, (arrived, lost) = self._agent, self._made, self._arrived_and_lost()
        check(f"made {made:,} = counted {arrived:,} + dropped {lost:,}", made == arrived + lost)
        activities = agent.total("activities_total")
        dropped = agent.counts("dropped_total", "stage")
        delivered = agent.counts("delivered_activities_total", "stage")
        for stage, produced in agent.counts("produced_activities_total", "stage").items():
            claim = f"{stage}: {produced:,} = {delivered[stage]:,} delivered + {dropped[stage]:,}"
            check(claim, produced == delivered[stage] + dropped[stage] == activities)
        written, refused = self._files.activities, dropped["trace_file"]
        left_out = self._left_out()
        claim = f"in files {written:,} + refused by the disk {refused:,} + left out {left_out:,}"
        check(claim, written + refused + left_out == delivered["sink:trace"])
        stored = report(agent.folder / "store")
        megabytes = sum(path.stat().st_size for path in agent.folder.glob("store/*/*")) / 1e6
        check(f"the store has {megabytes:,.0f} MB", megabytes <= Config.store_mb)
        digested = stored["activities"] - self._stored_before
        missing = activities - agent.dropped()["agent analysis_failed"] - digested
        check(f"it has digests of {digested:,}", missing <= dropped["sink:store"])
        reasons = {loss["reason"] for loss in stored["dropped"]}
        check("none of its files is damaged", "damaged_file" not in reasons)
        peak_mb, now_mb = agent.megabytes(), agent.megabytes("VmRSS")
        check(f"{now_mb:.0f} MB after the overload, whose peak was {peak_mb:.0f}", now_mb < 400)


def _steady_rate() -> int:
    """What takes CORE_SHARE of another agent. Larger batches are cheaper, so it is approached."""
    rate = 100_000.0
    with served() as agent, agent.attach(LOAD):
        watch(agent)
        for _ in range(5):
            rate = CORE_SHARE * 1e9 / agent.cost_ns(rate=rate, seconds=6, fresh_names=FRESH_NAMES)
    return min(int(round(rate, -3)), math.ceil(ACTIVITIES / LEAST_MINUTES / 60))


def _run(machine: Machine, rate: int, minutes: int, least_activities: float) -> None:
    observer = f"--observer={__package__}.raising:observer"
    with served(observer, environment=machine.environment) as agent:
        soak = Soak(agent, machine, rate)
        soak.kill()
        watch(agent)
        with soak.job() as job:
            soak.steady(job, minutes, least_activities)
            soak.overload(job)
        soak.accounts()
    errors = [line for line in agent.log if re.search("Traceback|internal error| failed", line)]
    others = [line for line in errors if "raised by the soak" not in line]
    planted, status = len(errors) - len(others), agent.process.returncode
    check(f"{planted} planted failures were reported", planted >= 5 or not soak.failures)
    check(f"it ends with status {status} {others}", not status and not others)


def main() -> None:
    print("GPU activity, the full disk and the steps of the clock are simulated.")
    os.environ["BENCH_LIBCUPTI"] = sys.argv[1]
    rate = _steady_rate()
    needed = math.ceil(ACTIVITIES / rate / 60)
    minutes = int(sys.argv[2]) if sys.argv[2:] else needed
    if minutes > MOST_MINUTES:
        sys.exit(f"{minutes} minutes at {rate:,}/s are over the limit of {MOST_MINUTES}.")
    print(f"{rate:,} activities a second for {minutes} minutes", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        _run(Machine(Path(folder)), rate, minutes, ACTIVITIES * min(minutes / needed, 1))
    sys.exit(bool(failed_checks))


if __name__ == "__main__":
    main()
