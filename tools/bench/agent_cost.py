"""What a whole agent can take on one core, and what it uses."""

import contextlib
import statistics
import time
from collections.abc import Iterator

from .clients import watch
from .harness import KINESTREAM, LOAD, RELEASED, Bench, Job, Result, Served, served
from .jobs import PEER_WINDOW_SECONDS

REAL_RATE = 41_000  # of one A100 rank in a real trace
PEAK_RATE = 500_000
_TRIED = range(100_000, 1_600_000, 100_000)


@contextlib.contextmanager
def _loaded(
    bench: Bench, *options: object, jobs: int = 1, program: list[str] = KINESTREAM
) -> Iterator[tuple[Served, list[Job]]]:
    with served(*options, one_core=True, program=program) as agent, contextlib.ExitStack() as stack:
        watch(agent)
        own = [agent.attach(*LOAD, KINESTREAM_LIBCUPTI=bench.standin) for _ in range(jobs)]
        yield agent, list(map(stack.enter_context, own))


def _cost_ns(agent: Served, jobs: list[Job], /, **load: float) -> float:
    before_s = agent.cpu_seconds()
    for job in jobs:
        job.tell(**load)
    made: int = sum(job.answer()["made"] for job in jobs)
    agent.settle()
    return (agent.cpu_seconds() - before_s) * 1e9 / made


def _idle_share(bench: Bench, program: list[str]) -> float:
    with served(program=program) as agent:
        with agent.attach(*LOAD, KINESTREAM_LIBCUPTI=bench.standin) as job:
            job.ask(rate=REAL_RATE, seconds=1)
            time.sleep(7)  # for what waits for late records
            agent.settle()
            before_s = agent.cpu_seconds()
            time.sleep(20)
            return (agent.cpu_seconds() - before_s) * 5


def _beside_released(bench: Bench, jobs: int, rate: int, seconds: int) -> tuple[float, float, str]:
    """Our time per activity and the released commit's, in turns, and a note on both."""
    runs: list[list[tuple[float, float, int]]] = [[], []]
    for side in (0, 1, 1, 0):
        program = bench.released if side else KINESTREAM
        with _loaded(bench, jobs=jobs, program=program) as (agent, own):
            _cost_ns(agent, own, rate=rate, seconds=3)
            cost_ns = _cost_ns(agent, own, rate=rate, seconds=seconds)
            runs[side].append((cost_ns, agent.megabytes(), agent.dropped().total()))
    ours, theirs = (statistics.mean(run[0] for run in own) for own in runs)
    notes = (
        f"{max(run[1] for run in own):.0f} MB, {sum(run[2] for run in own):,} dropped"
        for own in runs
    )
    return ours, theirs, " against ".join(notes)


def node_cost(bench: Bench) -> Iterator[Result]:
    *costs_ns, note = _beside_released(bench, 8, REAL_RATE, 30)
    ours, theirs = (cost_ns * 8 * REAL_RATE / 1e7 for cost_ns in costs_ns)
    is_met = ours <= theirs / 2 and int(note.split()[0]) < 400
    yield Result(
        *(f"agent's share of a core, 8 processes at {REAL_RATE:,}/s", ours, "%", RELEASED, theirs),
        *(note, ("half, in under 400 MB", is_met)),
    )
    ours, theirs, note = _beside_released(bench, 1, PEAK_RATE, 10)
    yield Result(
        *(f"agent's time per activity at {PEAK_RATE:,}/s", ours, "ns", RELEASED, theirs),
        *(note, ("0.75", ours <= 0.75 * theirs)),
    )
    ours, theirs = (_idle_share(bench, program) for program in (KINESTREAM, bench.released))
    yield Result(
        *("agent's share of a core with an idle GPU job", ours, "%", RELEASED, theirs),
        target=("under 0.5", ours < 0.5),
    )


def agent_cost(bench: Bench) -> Iterator[Result]:
    peer_rate, sustained, megabytes = bench.peer("add_peer")["per_second"], 0, 0.0
    with _loaded(bench) as (agent, jobs):
        _cost_ns(agent, jobs, rate=REAL_RATE, seconds=1)
        cost_ns = statistics.median(
            _cost_ns(agent, jobs, rate=REAL_RATE, seconds=4) for _ in range(3)
        )
        yield Result(f"agent's share of a core at {REAL_RATE:,}/s", cost_ns * REAL_RATE / 1e7, "%")
        for rate in _TRIED:
            began = time.monotonic()
            tried_ns = _cost_ns(agent, jobs, rate=rate, seconds=10)
            # Its queues could hide a small shortfall, so it must also have had time to spare.
            if agent.dropped() or tried_ns * rate > 1e9 or time.monotonic() - began > 11.5:
                break
            sustained, cost_ns, megabytes = rate, tried_ns, agent.megabytes()
    yield Result(
        *("activities on one core, with no drop", sustained, "/s", "torch.profiler", peer_rate),
        f"{cost_ns:,.0f} ns each; tried in steps of {_TRIED.step:,}",
        ("5x and 600,000", sustained >= max(5 * peer_rate, 600_000)),
    )
    peer = (
        f"torch.profiler's for {PEER_WINDOW_SECONDS} s",
        bench.peer("transformer_peer")["megabytes"],
    )
    yield Result(
        "peak memory until then", megabytes, "MB", *peer, target=("under 400", 0 < megabytes < 400)
    )


def flatness(bench: Bench) -> Iterator[Result]:
    pairs: dict[str, list[tuple[tuple[object, ...], int, dict[str, float]]]] = {
        "4,000 kernel names": [((), 1, {"rate": 300_000, "names": n}) for n in (4000, 400)],
        "10 processes": [((), count, {"rate": 30_000}) for count in (10, 1)],
        "96 MB of history": [(("--history-mb", mb), 1, {"rate": 300_000}) for mb in (96, 9.6)],
    }
    for what, sides in pairs.items():
        with contextlib.ExitStack() as stack:
            setups = [
                (stack.enter_context(_loaded(bench, *options, jobs=count)), load)
                for options, count, load in sides
            ]
            runs = [[_cost_ns(*own, seconds=3, **load) for own, load in setups] for _ in range(8)]
            note = "peak {:.0f} and {:.0f} MB".format(*(own[0].megabytes() for own, _ in setups))
        large, small = map(statistics.median, zip(*runs[1:], strict=True))
        yield Result(
            f"agent's time per activity with {what}", large, "ns", "with a tenth", small, note
        )
