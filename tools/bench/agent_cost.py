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
def loaded(
    bench: Bench, *options: object, jobs: int = 1, program: list[str] = KINESTREAM
) -> Iterator[tuple[Served, list[Job]]]:
    with served(*options, one_core=True, program=program) as agent, contextlib.ExitStack() as stack:
        watch(agent)
        own = [agent.attach(*LOAD, KINESTREAM_LIBCUPTI=bench.standin) for _ in range(jobs)]
        yield agent, list(map(stack.enter_context, own))


def cost_ns(agent: Served, jobs: list[Job], /, **load: float) -> float:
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


def _measured(
    bench: Bench, load: tuple[int, int, int], *options: str, program: list[str] = KINESTREAM
) -> tuple[float, float, int]:
    """The time per activity, the megabytes and the drops of a fresh agent."""
    jobs, rate, seconds = load
    with loaded(bench, *options, jobs=jobs, program=program) as (agent, own):
        cost_ns(agent, own, rate=rate, seconds=3)
        each_ns = cost_ns(agent, own, rate=rate, seconds=seconds)
        return each_ns, agent.megabytes(), agent.dropped().total()


def node_cost(bench: Bench) -> Iterator[Result]:
    for load, most in (((8, REAL_RATE, 30), 0.5), ((1, PEAK_RATE, 12), 0.75)):
        peer_ns, *peer = _measured(bench, load, program=bench.released)
        for files in ("chrome", "chrome,store"):  # the release has only the first
            each_ns, *ours = _measured(bench, load, f"--files={files}")
            yield Result(
                f"time per activity, {load[0]} at {load[1]:,}/s, --files {files}",
                *(each_ns, "ns", RELEASED, peer_ns),
                " against ".join("{:.0f} MB, {:,} dropped".format(*one) for one in (ours, peer)),
                (f"{most}, in under 400 MB", each_ns <= most * peer_ns and ours[0] < 400),
            )
    share, theirs = (_idle_share(bench, program) for program in (KINESTREAM, bench.released))
    yield Result(
        *("agent's share of a core with an idle GPU job", share, "%", RELEASED, theirs),
        target=("under 0.5", share < 0.5),
    )


def agent_cost(bench: Bench) -> Iterator[Result]:
    peer_rate, sustained, megabytes = bench.peer("add_peer")["per_second"], 0, 0.0
    with loaded(bench) as (agent, jobs):
        cost_ns(agent, jobs, rate=REAL_RATE, seconds=1)
        each_ns = statistics.median(
            cost_ns(agent, jobs, rate=REAL_RATE, seconds=4) for _ in range(3)
        )
        yield Result(f"agent's share of a core at {REAL_RATE:,}/s", each_ns * REAL_RATE / 1e7, "%")
        for rate in _TRIED:
            began = time.monotonic()
            tried_ns = cost_ns(agent, jobs, rate=rate, seconds=10)
            # Its queues could hide a small shortfall, so it must also have had time to spare.
            if agent.dropped() or tried_ns * rate > 1e9 or time.monotonic() - began > 11.5:
                break
            sustained, each_ns, megabytes = rate, tried_ns, agent.megabytes()
    yield Result(
        *("activities on one core, with no drop", sustained, "/s", "torch.profiler", peer_rate),
        f"{each_ns:,.0f} ns each; tried in steps of {_TRIED.step:,}",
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
                (stack.enter_context(loaded(bench, *options, jobs=count)), load)
                for options, count, load in sides
            ]
            runs = [[cost_ns(*own, seconds=3, **load) for own, load in setups] for _ in range(8)]
            note = "peak {:.0f} and {:.0f} MB".format(*(own[0].megabytes() for own, _ in setups))
        large, small = map(statistics.median, zip(*runs[1:], strict=True))
        yield Result(
            f"agent's time per activity with {what}", large, "ns", "with a tenth", small, note
        )
