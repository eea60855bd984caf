"""The programs that are measured. Run as a script, with the name of one."""

import contextlib
import ctypes
import importlib
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

ADDS = 50_000
ROUNDS = 21


def _collector() -> ctypes.PyDLL:
    return ctypes.PyDLL(os.environ["KINESTREAM_COLLECTOR"])


def _torch() -> Any:
    torch = importlib.import_module("torch")
    torch.set_num_threads(1)
    return torch


def _add_loop_ns(then: Callable[[], object] = lambda: None) -> float:
    """CPU time of the whole process for one `torch.add`, so that our own threads count."""
    add, one = _torch().add, _torch().ones(4)
    started_ns = time.process_time_ns()
    for _ in range(ADDS):
        add(one, one)
    then()
    return (time.process_time_ns() - started_ns) / ADDS


def add_observed(_: str) -> float:
    torch, added = _torch(), []
    for _round in range(ROUNDS):
        torch.autograd._enable_record_function(False)
        plain_ns = _add_loop_ns()
        torch.autograd._enable_record_function(True)
        added.append(_add_loop_ns(_collector().ks_flush) - plain_ns)
        time.sleep(0.1)  # for the agent to finish, so that it shares no cache with the next round
    return statistics.median(added)


def add_peer(_: str) -> dict[str, float]:
    torch, added, rates = _torch(), [], []
    for round_number in range(ROUNDS):
        plain_ns = _add_loop_ns()
        with torch.profiler.profile() as profiler:
            added.append(_add_loop_ns() - plain_ns)
            stopping_ns = time.process_time_ns()
        if round_number < 3:
            with tempfile.TemporaryDirectory() as folder:
                profiler.export_chrome_trace(f"{folder}/trace.json")
            rates.append(1e9 / (added[-1] + (time.process_time_ns() - stopping_ns) / ADDS))
    return {"added_ns": statistics.median(added), "per_second": statistics.median(rates)}


class _Span(ctypes.Structure):
    _fields_ = (
        *(("key", ctypes.c_void_p), ("name", ctypes.c_char_p), ("json", ctypes.c_char_p)),
        *(("sequence", ctypes.c_int64), ("origin", ctypes.c_uint32), ("kind", ctypes.c_uint16)),
    )


def simulated_training(request: str) -> int:
    """Ops, calls and kernels in the proportions of a real job, on two threads and four streams."""
    rate, seconds = map(float, request.split())
    gpu, collector, choose = ctypes.PyDLL(os.environ["KINESTREAM_LIBCUPTI"]), _collector(), random.Random(1)
    gpu.standin_init()
    kernels = [b"void kernel_%d<%b>(float*)" % (n, b"at::Tile<float, 128>, " * 12) for n in range(400)]
    ops = [[ctypes.byref(_Span(depth, b"aten::op_%d" % n, None, n, 0, 1)) for n in range(100)] for depth in (1, 2)]
    plan = [(choose.choice(ops[0]), choose.choice(ops[1]), choose.choice(kernels), 7 + n % 4) for n in range(500)]
    begin, end, launch, call = collector.ks_begin, collector.ks_end, gpu.standin_launch, gpu.standin_call
    duration = ctypes.c_int64(9000)

    def phase(name: bytes) -> int:
        collector.ks_annotate(3, name, None)
        for outer, inner, kernel, stream in plan:
            begin(outer)
            begin(inner)
            end(2)
            begin(inner)
            call(1, 135)
            launch(kernel, stream, duration)
            end(2)
            end(1)
        end(3)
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
