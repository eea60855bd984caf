"""What being profiled costs a real PyTorch job."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator

from ...stream.model.kinds import Kind
from ..client.remote import command, set_paused
from .clients import watch
from .harness import JOBS, KINESTREAM, Bench, Result, alone, served, started

_WITHOUT_OPS = ",".join(kind.label for kind in Kind if kind != Kind.CPU_OP)


def _per_op(bench: Bench) -> Iterator[Result]:
    ours, peers = [], []
    with served(one_core=True) as agent, agent.attach(*JOBS, "add_observed") as job:
        for turn in range(3):
            peers.append((alone if turn else bench.peer)("add_peer")["added_ns"])
            ours += [job.ask(), job.ask()]
            agent.settle()
        set_paused(agent.url, None, True)
        paused_ns = job.ask()
    added_ns, peer_ns = statistics.median(ours), statistics.median(peers)
    yield Result(
        *("CPU time added per op, shipping included", added_ns, "ns", "torch.profiler", peer_ns),
        target=("at most 1/3", added_ns <= peer_ns / 3),
    )
    yield Result("  of which PyTorch's, for an empty callback", alone("add_floor"), "ns")
    yield Result("  while paused", paused_ns, "ns")


def _transformer(bench: Bench) -> Iterator[Result]:
    rounds = []
    with served(one_core=True) as agent, agent.attach(*JOBS, "transformer_ns") as job:
        watch(agent)
        job.ask()
        for _ in range(30):
            set_paused(agent.url, None, True)
            plain_ns = job.ask()
            set_paused(agent.url, None, False)
            with command(agent.url, None, type="request", kinds=_WITHOUT_OPS):
                light_ns = job.ask()
            rounds.append((job.ask() / plain_ns, light_ns / plain_ns))
        dropped = agent.dropped().total()
    full, light = map(statistics.median, zip(*rounds, strict=True))
    floor, peer = alone("transformer_floor"), bench.peer("transformer_peer")
    yield Result(
        *("slowdown of a small transformer", full, "x", "torch.profiler", peer["slowdown"]),
        f"{dropped} dropped; the peer is blind {peer['blind']:.0%} of the time",
        ("at most 0.05 above the floor, never blind", full <= floor + 0.05 and not dropped),
    )
    yield Result("  the floor: an empty callback", floor, "x")
    yield Result("  with ops turned off", light, "x", target=("at most 1.01", light <= 1.01))


def _pauses(bench: Bench) -> Iterator[Result]:
    runs = []
    with served(one_core=True) as agent, agent.attach(*JOBS, "longest_pause_ms") as job:
        watch(agent)
        job.ask()
        with started(*JOBS, "longest_pause_ms", KINESTREAM_COLLECTOR="") as control:
            control.ask()
            for _ in range(7):
                agent.settle()
                runs.append((control.ask(), job.ask()))
    plain, ours = zip(*runs, strict=True)
    longest_ms, peer_ms = statistics.median(ours), bench.peer("transformer_peer")["pause_ms"]
    yield Result(
        *("longest pause in 600,000 ops", longest_ms, "ms", "torch.profiler", peer_ms),
        f"worst {max(ours):.1f}; alone {statistics.median(plain):.1f}, worst {max(plain):.1f}",
        ("under 5", longest_ms < 5),
    )


def _start_up() -> Iterator[Result]:
    def seconds(*prefix: str) -> float:
        began = time.monotonic()
        with started("sh", "-c", 'exec "$@" 2>/dev/null', "-", *prefix, *JOBS, "first_op") as job:
            with contextlib.suppress(BrokenPipeError):
                job.tell()
            job.answer()
            return time.monotonic() - began

    with tempfile.TemporaryDirectory() as folder:
        run = *KINESTREAM, "run", "--listen", "127.0.0.1:0", "--trace-dir", folder, "--"
        added = statistics.median(seconds(*run) - seconds() for _ in range(5))
    yield Result("start-up added, to the first op", added, "s", target=("under 0.5", added < 0.5))


def _spans() -> Iterator[Result]:
    with served(one_core=True) as agent, agent.attach(*JOBS, "span_ns") as job:
        profiled = job.ask()
    for measure, found, key in (
        ("span(), profiled", profiled, "span"),
        ("span() with two metadata fields, profiled", profiled, "with_metadata"),
        ("span(), not profiled", alone("span_ns"), "span"),
    ):
        yield Result(measure, found[key], "ns", "nullcontext", found["nullcontext"])


def job_cost(bench: Bench) -> Iterator[Result]:
    for results in (_per_op(bench), _transformer(bench), _pauses(bench), _start_up(), _spans()):
        yield from results
