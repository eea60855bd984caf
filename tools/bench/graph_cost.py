"""What the agent pays for a kernel of a CUDA graph, against one that is launched on its own."""

import contextlib
import ctypes
import json
import os
import sys
import time
from collections.abc import Iterator

from ...sources.collector.job.library import Span
from .harness import Bench, Result, served

GRAPHS, NODES, NAMES = 60, 1000, 40
RATE, SECONDS = 50_000, 15


@contextlib.contextmanager
def _op(collector: ctypes.CDLL, name: bytes) -> Iterator[None]:
    collector.ks_begin(ctypes.byref(Span(1, name, None, -1, 0, 1, 0)))
    yield
    collector.ks_end(ctypes.c_void_p(1))


def _job() -> None:
    """The eager kernels have a launch and no op, which is the least that one can cost."""
    gpu, collector = (
        ctypes.CDLL(os.environ[f"KINESTREAM_{one}"]) for one in ("LIBCUPTI", "COLLECTOR")
    )
    gpu.standin_end_capture.restype = ctypes.c_void_p
    gpu.standin_init()
    names = [b"kernel %d" % (at % NAMES) for at in range(NODES)]
    graphs = []
    for _ in range(GRAPHS):
        gpu.standin_begin_capture(7)
        for name in names:
            with _op(collector, b"op of " + name):
                gpu.standin_launch(name, 7, 1000)
        graphs.append(ctypes.c_void_p(gpu.standin_end_capture(7)))
    for line in sys.stdin:
        asked, began_s = json.loads(line), time.monotonic()
        for turn in range(turns := asked["seconds"] * RATE // NODES):
            if asked["as_graphs"]:
                gpu.standin_replay(graphs[turn % GRAPHS], 7)
            for name in () if asked["as_graphs"] else names:
                gpu.standin_launch(name, 7, 1000)
            time.sleep(max(began_s + (turn + 1) * NODES / RATE - time.monotonic(), 0))
        print(turns * NODES, flush=True)


def graph_cost(bench: Bench) -> Iterator[Result]:
    times_ns: dict[bool, list[float]] = {True: [], False: []}
    with served("--stack-hz", 0) as agent:
        with agent.attach(sys.executable, "-m", __name__, KINESTREAM_LIBCUPTI=bench.standin) as job:
            job.ask(seconds=2, as_graphs=True)
            for as_graphs in (True, False, False, True):
                agent.settle()
                before_s, kernels = (
                    agent.cpu_seconds(),
                    job.ask(seconds=SECONDS, as_graphs=as_graphs),
                )
                agent.settle()
                times_ns[as_graphs].append((agent.cpu_seconds() - before_s) * 1e9 / kernels)
        dropped = agent.dropped()
    ours, peers = (sum(own) / len(own) for own in times_ns.values())
    yield Result(
        *(f"agent's time per kernel of {GRAPHS} graphs of {NODES:,}", ours, "ns", "eager", peers),
        note=f"dropped {dict(dropped)}" * bool(dropped),
        target=("within 1.2x", ours < 1.2 * peers and not dropped),
    )


if __name__ == "__main__":
    _job()
