"""The programs that are measured. Run as a module, with the name of one."""

import contextlib
import ctypes
import functools
import importlib
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from ...sources.collector.job.build import compile_arguments
from ...sources.collector.job.spans import span

ROUND_CALLS = 2_000
ROUNDS = 400
PEER_WINDOW_SECONDS = 2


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


def _observe_nothing() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, library = os.path.join(os.path.dirname(__file__), "floor.cpp"), f"{folder}/floor.so"
        subprocess.run(["c++", *compile_arguments(_torch(), source, library)], check=True)
        ctypes.CDLL(library).observe_nothing()


def add_floor(_: str) -> float:
    _observe_nothing()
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


@functools.cache
def _transformer_step(batches: int = 1) -> Callable[[], None]:
    """So small that its time goes to dispatching ops, which is the worst case for a profiler.

    Each call is one batch, and the optimizer runs after every `batches` of them.
    """
    torch = _torch()
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2)
    optimizer, inputs = torch.optim.AdamW(model.parameters()), torch.ones(4, 16, 32)

    numbers = itertools.cycle(range(1, batches + 1))

    def step() -> None:
        model(inputs).sum().backward()
        if next(numbers) == batches:
            optimizer.step()
            optimizer.zero_grad()

    for _ in range(20):
        step()
    return step


def _step_times_ns(seconds: float, batches: int = 1) -> list[int]:
    step, times = _transformer_step(batches), [time.perf_counter_ns()]
    while times[-1] - times[0] < seconds * 1e9:
        step()
        times.append(time.perf_counter_ns())
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def transformer_ns(_: str) -> float:
    _step_times_ns(0.1)  # for the agent to get to work, or to finish it
    return statistics.mean(_step_times_ns(0.3))


def mean_batch_ns(line: str) -> float:
    """At about ten steps a second, as real training has."""
    return statistics.mean(_step_times_ns(json.loads(line)["seconds"], batches=80))


def transformer_slowdown(line: str) -> tuple[float, float]:
    """Against a random fifth of its own steps, which run with PyTorch's callbacks switched off.

    Two processes differ by more than the 1% that is to be measured. So do two seconds of one
    process, which is why it is one step of every five in a row. Returns its standard error too.
    """
    step, switch = _transformer_step(), _torch().autograd._enable_record_function
    times: dict[bool, list[int]] = {True: [], False: []}
    until = time.monotonic() + json.loads(line)["seconds"]
    while time.monotonic() < until:
        for is_seen in random.sample([False, True], counts=[1, 4], k=5):
            switch(is_seen)
            began_ns = time.perf_counter_ns()
            step()
            times[is_seen].append(time.perf_counter_ns() - began_ns)
    plain_ns = statistics.mean(times[False])
    added = [
        statistics.mean([own_ns, *times[True][4 * at : 4 * at + 4]]) - own_ns
        for at, own_ns in enumerate(times[False])
    ]
    error_ns = statistics.stdev(added) / len(added) ** 0.5 if len(added) > 1 else plain_ns
    return 1 + statistics.mean(added) / plain_ns, error_ns / plain_ns


def transformer_floor(_: str) -> float:
    _observe_nothing()
    ratios = []
    for _round in range(60):
        times = []
        for is_on in (False, True):
            _torch().autograd._enable_record_function(is_on)
            times.append(statistics.mean(_step_times_ns(0.1)))
        ratios.append(times[1] / times[0])
    return statistics.median(ratios)


def transformer_peer(_: str) -> dict[str, float]:
    """torch.profiler, exporting one window after another."""
    torch, windows = _torch(), []
    settings = torch._C._profiler._ExperimentalConfig(trace_only=True)
    _transformer_step()
    before_mb = _peak_mb()
    for _window in range(3):
        plain_ns, began_ns = statistics.mean(_step_times_ns(1)), time.perf_counter_ns()
        with tempfile.TemporaryDirectory() as folder:
            with torch.profiler.profile(experimental_config=settings) as profiler:
                times = _step_times_ns(PEER_WINDOW_SECONDS)
            profiler.export_chrome_trace(f"{folder}/trace.json")
        whole_ns = time.perf_counter_ns() - began_ns
        pause_ns = whole_ns - sum(times)
        windows.append((whole_ns / len(times) / plain_ns, pause_ns / whole_ns, pause_ns / 1e6))
    medians = map(statistics.median, zip(*windows, strict=True))
    found = dict(zip(("slowdown", "blind", "pause_ms"), medians, strict=True))
    return found | {"megabytes": _peak_mb() - before_mb}


def _peak_mb() -> float:
    """Not from getrusage, whose figure starts at the parent's size."""
    with open("/proc/self/status") as status:
        return int(status.read().partition("\nVmHWM:")[2].split()[0]) * 1024 / 1e6


def longest_pause_ms(_: str) -> float:
    """The longest that any one op took, of 600,000, whatever the cause."""
    torch = _torch()
    add, now = functools.partial(torch.add, torch.ones(4), torch.ones(4)), time.perf_counter_ns
    longest_ns, last_ns = 0, now()
    for _call in range(600_000):
        add()
        longest_ns = max(longest_ns, -last_ns + (last_ns := now()))
    return longest_ns / 1e6


def first_op(_: str) -> None:
    _torch().ones(1)


if __name__ == "__main__":
    job = globals()[sys.argv[1]]
    with contextlib.suppress(BrokenPipeError):
        for line in sys.stdin if "KINESTREAM_COLLECTOR" in os.environ else [""]:
            print(json.dumps(job(line)), flush=True)
