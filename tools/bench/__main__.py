"""Usage: python -m kinestream.tools.bench STAND_IN_LIBCUPTI [replay]"""

import contextlib
import statistics
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator

from websockets import ConnectionClosed
from websockets.sync.client import connect

from ..remote import set_paused
from .big_trace import replay_cost
from .harness import Result, alone, profiled


def op_cost(peer_ns: float) -> Iterator[Result]:
    with profiled("add_observed") as job:
        added_ns = statistics.median(job.ask() for _ in range(5))
        set_paused(job.url, None, True)
        paused_ns, dropped = job.ask(), job.finish()
    yield Result(
        "CPU time added per op, shipping included",
        added_ns,
        "ns",
        "torch.profiler",
        peer_ns,
        dropped,
    )
    yield Result("  of which PyTorch's, for an empty callback", alone("add_floor"), "ns")
    yield Result("CPU time added per op while paused", paused_ns, "ns")


def span_cost() -> Iterator[Result]:
    with profiled("span_ns") as job:
        under_run, dropped = job.ask(), job.finish()
    for measure, found, key, note in (
        ("span(), profiled", under_run, "span", dropped),
        ("span() with two metadata fields, profiled", under_run, "with_metadata", ""),
        ("span(), not profiled", alone("span_ns"), "span", ""),
    ):
        yield Result(measure, found[key], "ns", "nullcontext", found["nullcontext"], note)


def _view(url: str) -> None:
    with contextlib.suppress(ConnectionClosed, OSError):
        with connect(f"ws{url[4:]}ws", proxy=None, max_queue=None) as viewer:
            for _ in viewer:
                pass


def _scrape(url: str) -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError):
        for _ in range(4):
            opener.open(f"{url}metrics").close()
            time.sleep(5)


def agent_rate(standin: str, peer_rate: float) -> Iterator[Result]:
    for offered in (41_000, 300_000):
        with profiled("simulated_training", KINESTREAM_LIBCUPTI=standin) as job:
            for consumer in (_view, _scrape):
                threading.Thread(target=consumer, args=(job.url,), daemon=True).start()
            job.ask(f"{offered} 1")
            rates = []
            for _ in range(3):
                time.sleep(0.5)
                before_s, made = job.agent_cpu_seconds(), job.ask(f"{offered} 5")
                time.sleep(0.5)  # for the last batches to reach the disk
                rates.append(made / (job.agent_cpu_seconds() - before_s))
            measure, dropped = f"activities per agent CPU second, at {offered:,}/s", job.finish()
        yield Result(
            measure,
            statistics.median(rates),
            "/s",
            "torch.profiler with export",
            peer_rate,
            dropped,
        )


def _live(standin: str) -> Iterator[Result]:
    peer = alone("add_peer")
    yield from op_cost(peer["added_ns"])
    yield from span_cost()
    yield from agent_rate(standin, peer["per_second"])


print("GPU activity is simulated. Ratios are ours over the peer's, measured in this run.")
for result in replay_cost() if sys.argv[2:] == ["replay"] else _live(sys.argv[1]):
    print(result, flush=True)
