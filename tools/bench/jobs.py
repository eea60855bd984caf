"""The programs that are measured. Run as a module, with the name of one."""

import contextlib
import ctypes
import functools
import importlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..._annotations import span
from ...sources.job.build import compile_arguments
from ...sources.job.library import Span

ROUND_CALLS = 2_000
ROUNDS = 400


def _collector() -> ctypes.PyDLL:
    return ctypes.PyDLL(os.environ["KINESTREAM_COLLECTOR"])


def _torch() -> Any:
    torch = importlib.import_module("torch")
    torch.set_num_threads(1)
    return torch


def _loop_ns(work: Callable[[], object]) -> float:
    started_ns = time.thread_time_ns()
    for _ in range(ROUND_CALLS):
        work()
    return (time.thread_time_ns() - started_ns) / ROUND_CALLS


def _added_per_op_ns(rounds: int) -> float:
    """Short rounds with callbacks off and on alternate, so that both meet the same noise."""
    torch, added = _torch(), []
    add = functools.partial(torch.add, torch.ones(4), torch.ones(4))
    for _ in range(rounds):
        torch.autograd._enable_record_function(False)
        plain_ns = _loop_ns(add)
        torch.autograd._enable_record_function(True)
        added.append(_loop_ns(add) - plain_ns)
    return statistics.median(added)


def _other_threads_ns() -> int:
    return time.process_time_ns() - time.thread_time_ns()


def add_observed(_: str) -> float:
    _added_per_op_ns(1)
    before_ns, added_ns = _other_threads_ns(), _added_per_op_ns(ROUNDS)
    _collector().ks_flush()
    return added_ns + (_other_threads_ns() - before_ns) / (ROUNDS * ROUND_CALLS)


def span_ns(_: str) -> dict[str, float]:
    def enter(context: Callable[[str], Any]) -> None:
        with context("load"):
            pass

    def with_metadata() -> None:
        with span("load", shard=3, path="a"):
            pass

    loops: dict[str, Callable[[], object]] = {
        "span": functools.partial(enter, span),
        "with_metadata": with_metadata,
        "nullcontext": functools.partial(enter, contextlib.nullcontext),
        "call": functools.partial(lambda _: None, span),
    }
    rounds = [{name: _loop_ns(work) for name, work in loops.items()} for _round in range(100)]
    return {name: statistics.median(one[name] - one["call"] for one in rounds) for name in loops}


def add_floor(_: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        source, library = os.path.join(os.path.dirname(__file__), "floor.cpp"), f"{folder}/floor.so"
        subprocess.run(["c++", *compile_arguments(_torch(), source, library)], check=True)
        ctypes.CDLL(library).observe_nothing()
    return _added_per_op_ns(ROUNDS)


def add_peer(_: str) -> dict[str, float]:
    added, rates, rounds = [], [], ROUNDS // 10
    for _window in range(5):
        with _torch().profiler.profile() as profiler:
            added.append(_added_per_op_ns(rounds))
            stopping_ns = time.process_time_ns()
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(f"{folder}/trace.json")
        export_ns = (time.process_time_ns() - stopping_ns) / (rounds * ROUND_CALLS)
        rates.append(1e9 / (added[-1] + export_ns))
    return {"added_ns": statistics.median(added), "per_second": statistics.median(rates)}


def simulated_training(request: str) -> int:
    """Ops, calls and kernels in the proportions of a real job, on two threads and four streams."""
    rate, seconds = map(float, request.split())
    gpu, collector, choose = (
        ctypes.PyDLL(os.environ["KINESTREAM_LIBCUPTI"]),
        _collector(),
        random.Random(1),
    )
    gpu.standin_init()
    kernels = [
        b"void kernel_%d<%b>(float*)" % (n, b"at::Tile<float, 128>, " * 12) for n in range(400)
    ]
    ops = [
        [ctypes.byref(Span(depth, b"aten::op_%d" % n, None, n, 0, 1)) for n in range(100)]
        for depth in (1, 2)
    ]
    plan = [
        (choose.choice(ops[0]), choose.choice(ops[1]), choose.choice(kernels), 7 + n % 4)
        for n in range(500)
    ]
    begin, end, launch, call = (
        collector.ks_begin,
        collector.ks_end,
        gpu.standin_launch,
        gpu.standin_call,
    )
    duration = ctypes.c_int64(9000)

    def phase(name: bytes) -> int:
        collector.ks_annotate(name, None)
        for outer, inner, kernel, stream in plan:
            begin(outer)
            begin(inner)
            end(2)
            begin(inner)
            call(1, 135)
            launch(kernel, stream, duration)
            end(2)
            end(1)
        end(name)
        return 6 * len(plan) + 1

    made, started = 0, time.monotonic()
    with ThreadPoolExecutor(1) as second_thread:
        while made < rate * seconds:
            made += phase(b"forward") + second_thread.submit(phase, b"backward").result()
            time.sleep(max(started + made / rate - time.monotonic(), 0))
    gpu.standin_wait()
    collector.ks_flush()
    return made


if __name__ == "__main__":
    job = globals()[sys.argv[1]]
    with contextlib.suppress(BrokenPipeError):
        for line in sys.stdin if "KINESTREAM_COLLECTOR" in os.environ else [""]:
            print(json.dumps(job(line)), flush=True)
