"""A node of eight ranks, and a single rank, each beside the last release."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ... import report
from .agents import Agent, served
from .clients import delays_ms, follow, scrape
from .feed import Fed, Recorded, feed, record
from .figures import check, show, show_tail
from .file_count import FileCount
from .load import REAL_RATE
from .programs import LOAD, RELEASE, release

RANKS, GRAPH_RATE = 8, 125_000
LONG_SECONDS, GRAPH_SECONDS, TRY_SECONDS, RANK_SECONDS = 300, 60, 12, 30
_LAP_SECONDS = 10
_ALL_KEPT = "--write-mb-per-s=none", "--keep-mb=8000"
_LATEST_S = 0.1  # an agent that ends further behind would drop in a longer run


class Run(NamedTuple):
    fed: Fed
    each_ns: float
    megabytes: float
    written_mb_per_s: float
    workers: int
    dropped: Counter[str]


@contextlib.contextmanager
def _served(*options: str, is_release: bool = False, one_core: bool = False) -> Iterator[Agent]:
    """It records every op, which the release does by default, and it is scraped."""
    command = release() if is_release else None
    budget = None if is_release else "none"
    with served(*options, one_core=one_core, budget=budget, command=command) as agent:
        scrape(agent)
        yield agent


def _run(agent: Agent, recorded: Recorded, laps: int) -> Run:
    before_s, before_bytes = agent.cpu_seconds(), agent.status("write_bytes", "io")
    fed = feed(f"{agent.folder}/socket", recorded, RANKS, laps)
    workers, megabytes = agent.workers, agent.megabytes() + agent.slot_megabytes()
    agent.settle()
    each_ns = (agent.cpu_seconds() - before_s) * 1e9 / fed.activities
    written_mb = (agent.status("write_bytes", "io") - before_bytes) / 1e6
    megabytes = max(megabytes, agent.megabytes())
    return Run(fed, each_ns, megabytes, written_mb / fed.seconds, workers, agent.dropped())


def _run_release(recorded: Recorded, laps: int) -> Run:
    with _served(is_release=True) as agent:
        return _run(agent, recorded, laps)


def _compare(
    load: str,
    ours: Run,
    peer: Run,
    most_ns: float = math.inf,
    most_mb: float = math.inf,
    most_written: float = math.inf,
) -> None:
    print(f"{load}, for {ours.fed.seconds:.0f} s, with {ours.workers} workers")
    dropped = ours.dropped.total()
    note = f"{RELEASE}: {dict(peer.dropped)}; ours: {dict(ours.dropped)}"
    show("  dropped", dropped, "", at_most=0, note=note)
    show("  CPU time per activity", ours.each_ns, "ns", (RELEASE, peer.each_ns), at_most=most_ns)
    show("  peak memory", ours.megabytes, "MB", (RELEASE, peer.megabytes), at_most=most_mb)
    written = RELEASE, peer.written_mb_per_s
    show("  written", ours.written_mb_per_s, "MB/s", written, at_most=most_written)


def _left_out(agent: Agent) -> int:
    return agent.total("left_out_activities_total")


def training_cost() -> None:
    recorded, laps = record(rate=REAL_RATE, seconds=_LAP_SECONDS), LONG_SECONDS // _LAP_SECONDS
    load, peer = f"{RANKS} ranks at {REAL_RATE:,}/s", _run_release(recorded, laps)
    with _served() as agent:
        _compare(load, _run(agent, recorded, laps), peer, peer.each_ns / 2, 400, 2.5)
    with _served(*_ALL_KEPT) as agent:
        _compare(f"{load} with {_ALL_KEPT[0]}", _run(agent, recorded, laps), peer)
        activities, left_out = agent.total("activities_total"), _left_out(agent)
        agent.stop()
        (files := FileCount(agent.folder)).update()
        claim = f"the traces have {files.activities:,} of {activities:,} activities"
        check(claim, files.activities == activities and not left_out)
        stored = files.stored()
        check(f"the store has {stored:,}", stored == activities)


def graphs_cost() -> None:
    recorded = record("launch", rate=GRAPH_RATE, seconds=4, as_graphs=True)
    peer = _run_release(recorded, laps := GRAPH_SECONDS // 4)
    with _served() as agent:
        ours = _run(agent, recorded, laps)
        _compare(f"{RANKS} ranks at {GRAPH_RATE:,} graph kernels/s", ours, peer, most_mb=800)
        count = agent.total("kernel_duration_seconds_count")
        time_ns = round(sum(agent.values("kernel_duration_seconds_sum").values()) * 1e9, -3)
        agent.stop()
        kernels = report(agent.folder / "store")["kernels"]
    sent = ours.fed.kernels, ours.fed.kernel_ns
    check(f"the metrics have {count:,} kernels of {time_ns:,.0f} ns", (count, time_ns) == sent)
    stored = sum(row["count"] for row in kernels), sum(row["total_ns"] for row in kernels)
    check(f"`report` has {stored[0]:,} of {stored[1]:,} ns", stored == sent)


def _keeps_up(rate: int, is_release: bool, one_core: bool) -> bool:
    recorded = record(rate=rate / RANKS, seconds=2)
    with _served(is_release=is_release, one_core=one_core) as agent:
        run = _run(agent, recorded, TRY_SECONDS // 2)
    was_as_fast = run.fed.activities / run.fed.seconds > 0.95 * rate
    print(
        f"  tried {run.fed.activities / run.fed.seconds:,.0f}/s: {run.each_ns:,.0f} ns each,",
        f"{run.workers} workers, {run.fed.behind_s:.1f} s behind, dropped {dict(run.dropped)}",
        flush=True,
    )
    return was_as_fast and not run.dropped and run.fed.behind_s < _LATEST_S


def _highest_rate(is_release: bool, one_core: bool) -> float:
    """By bisection, to within 7%. Not a number if it kept up with none that was tried."""
    low, high = (200_000, 580_000) if is_release else (600_000, 1_750_000)
    highest = math.nan
    while high > 1.07 * low:
        if _keeps_up(rate := round(math.sqrt(low * high)), is_release, one_core):
            highest = low = rate
        else:
            high = rate
    return highest


def scaling() -> None:
    one, all_cores = (_highest_rate(False, one_core) for one_core in (True, False))
    peers = [(RELEASE, _highest_rate(True, one_core)) for one_core in (True, False)]
    show(f"highest rate of {RANKS} ranks, on one core", one, "/s", peers[0])
    show("  on all cores", all_cores, "/s", peers[1])
    peer = RELEASE, peers[1][1] / peers[0][1]
    show("  all cores against one", all_cores / one, "x", peer, at_least=1.6)


def _one_rank(is_release: bool) -> tuple[float, float, list[float]]:
    """The CPU time per activity with nobody watching and with a page, and then kernels' delays."""
    with _served(is_release=is_release) as agent, agent.attach(LOAD):
        agent.cost_ns(rate=REAL_RATE, seconds=3)
        alone_ns = agent.cost_ns(rate=REAL_RATE, seconds=RANK_SECONDS)
        follow(agent)
        watched_ns = agent.cost_ns(rate=REAL_RATE, seconds=RANK_SECONDS)
        delays = delays_ms(agent, "kernel")
        agent.cost_ns(rate=REAL_RATE, seconds=RANK_SECONDS)
        return alone_ns, watched_ns, delays["kernel"]


def rank_cost() -> None:
    (alone_ns, watched_ns, delays), peer = _one_rank(False), _one_rank(True)
    measure = f"CPU time per activity, one rank at {REAL_RATE:,}/s"
    show(measure, alone_ns, "ns", (RELEASE, peer[0]), at_most=peer[0] / 2)
    show("  with a following page", watched_ns, "ns", (RELEASE, peer[1]), at_most=peer[1] / 2)
    show_tail("  from the end of a kernel to a subscriber", delays, 200, (RELEASE, peer[2]))
    show("agent's share of a core with an idle GPU job", _idle_percent(), "%", at_most=0.5)


def _idle_percent() -> float:
    with served() as agent, agent.attach(LOAD) as job:
        job.ask("train", rate=REAL_RATE, seconds=1)
        time.sleep(7)  # for what waits for late records
        agent.settle()
        before_s = agent.cpu_seconds()
        time.sleep(20)
        return 100 * (agent.cpu_seconds() - before_s) / 20
