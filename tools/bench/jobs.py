"""The PyTorch job. Each line of input names a function and its arguments, and gets one back."""

import contextlib
import ctypes
import functools
import gc
import importlib
import itertools
import json  # this runs as the job
import os
import random
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

from ...sources.collector.job.spans import span
from .figures import medians

ROUND_CALLS = 2_000
ROUNDS = 400
PEER_WINDOW_SECONDS = 2


class PeerPerOp(NamedTuple):
    added_ns: float
    per_second: float  # with the export


class PeerTransformer(NamedTuple):
    slowdown: float
    blind_share: float
    pause_ms: float
    megabytes: float


def _torch() -> Any:
    torch = importlib.import_module("torch")
    torch.set_num_threads(1)
    return torch


def _loop_ns(work: Callable[[], object] | str) -> float:
    names = {"span": span, "nullcontext": contextlib.nullcontext, "gc": gc}
    timer = timeit.Timer(work, "gc.enable()", time.thread_time_ns, names)  # as in a real job
    return timer.timeit(ROUND_CALLS) / ROUND_CALLS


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


def add_observed() -> float:
    _added_per_op_ns(1)
    before_ns, added_ns = _other_threads_ns(), _added_per_op_ns(ROUNDS)
    ctypes.PyDLL(os.environ["KINESTREAM_COLLECTOR"]).ks_flush()
    return added_ns + (_other_threads_ns() - before_ns) / (ROUNDS * ROUND_CALLS)


def span_ns() -> dict[str, float]:
    """What each statement takes beyond an empty one."""
    statements = {
        "span": "with span('load'): pass",
        "with_metadata": "with span('load', shard=3, path='a'): pass",
        "nullcontext": "with nullcontext('load'): pass",
        "empty": "pass",
    }
    rounds = [{name: _loop_ns(code) for name, code in statements.items()} for _round in range(100)]
    return {name: statistics.median(ns[name] - ns["empty"] for ns in rounds) for name in statements}


def add_peer() -> PeerPerOp:
    added, rates, rounds = [], [], ROUNDS // 10
    for _window in range(5):
        with _torch().profiler.profile() as profiler:
            added.append(_added_per_op_ns(rounds))
            stopping_ns = time.process_time_ns()
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(f"{folder}/trace.json")
        export_ns = (time.process_time_ns() - stopping_ns) / (rounds * ROUND_CALLS)
        rates.append(1e9 / (added[-1] + export_ns))
    return PeerPerOp(statistics.median(added), statistics.median(rates))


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


def mean_step_ns(seconds: float, batches: int = 1) -> float:
    return statistics.mean(_step_times_ns(seconds, batches))


def transformer_slowdown(seconds: float) -> tuple[float, float]:
    """Against a random fifth of its own steps, which run with PyTorch's callbacks switched off.

    Two processes differ by more than the 1% that is to be measured. So do two seconds of one
    process, which is why it is one step of every five in a row. Returns its standard error too.
    """
    step, switch = _transformer_step(), _torch().autograd._enable_record_function
    plain, added = [], []
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        times, unseen = [], random.randrange(5)
        for at in range(5):
            switch(at != unseen)
            began_ns = time.perf_counter_ns()
            step()
            times.append(time.perf_counter_ns() - began_ns)
        plain.append(times[unseen])
        added.append(statistics.mean(times) - times[unseen])
    plain_ns = statistics.mean(plain)
    error_ns = statistics.stdev(added) / len(added) ** 0.5 if len(added) > 1 else plain_ns
    return 1 + statistics.mean(added) / plain_ns, error_ns / plain_ns


def transformer_peer() -> PeerTransformer:
    """torch.profiler, exporting one window after another."""
    torch, windows = _torch(), []
    settings = torch._C._profiler._ExperimentalConfig(trace_only=True)
    _transformer_step()
    before_mb = _peak_mb()
    for _window in range(3):
        plain_ns, began_ns = mean_step_ns(1), time.perf_counter_ns()
        with tempfile.TemporaryDirectory() as folder:
            with torch.profiler.profile(experimental_config=settings) as profiler:
                times = _step_times_ns(PEER_WINDOW_SECONDS)
            profiler.export_chrome_trace(f"{folder}/trace.json")
        whole_ns = time.perf_counter_ns() - began_ns
        pause_ns = whole_ns - sum(times)
        windows.append((whole_ns / len(times) / plain_ns, pause_ns / whole_ns, pause_ns / 1e6))
    slowdown, blind_share, pause_ms = medians(windows)
    return PeerTransformer(slowdown, blind_share, pause_ms, _peak_mb() - before_mb)


def _peak_mb() -> float:
    """Not from getrusage, whose figure starts at the parent's size."""
    with open("/proc/self/status") as status:
        return int(status.read().partition("\nVmHWM:")[2].split()[0]) * 1024 / 1e6


def longest_pause_ms() -> float:
    """The longest that any one op took, of 600,000, whatever the cause."""
    torch = _torch()
    add, now = functools.partial(torch.add, torch.ones(4), torch.ones(4)), time.perf_counter_ns
    longest_ns, last_ns = 0, now()
    for _call in range(600_000):
        add()
        now_ns = now()
        longest_ns, last_ns = max(longest_ns, now_ns - last_ns), now_ns
    return longest_ns / 1e6


def first_op() -> None:
    _torch().ones(1)


if __name__ == "__main__":
    for line in sys.stdin:
        function, arguments = json.loads(line)
        print(json.dumps(globals()[function](**arguments)), flush=True)
