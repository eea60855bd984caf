"""A simulated training job, at any rate. Run under an agent, with the stand-in libcupti.

Each line of input names a method of `Load` and its arguments, and gets one line back.
"""

import contextlib
import ctypes
import itertools
import json  # this runs as the job
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_int64, c_void_p
from pathlib import Path
from typing import NamedTuple

from ...sources.collector.job.library import Span

REAL_RATE = 41_000  # activities a second, of one A100 rank in a real trace
PEAK_RATE = 500_000
STEP_NS = 100_000_000
GRAPHS, NODES = 60, 1000
_NODE_NAMES = [b"kernel %d" % (at % 40) for at in range(NODES)]
_LAUNCH_RATE = 50_000
KERNEL_NAME = b"void kernel_%%d<%b>(float*)" % (b"at::native::Tile<float, 128>, " * 9)
_NAMES = 400
_KERNELS = (c_char_p * _NAMES)(*(KERNEL_NAME % number for number in range(_NAMES)))
_OPS = (c_char_p * _NAMES)(*(b"aten::op_%d" % number for number in range(_NAMES // 4)))
# Each op's kernels and their lengths. Several ops share a kernel, and one runs every tenth step.
_MODEL: dict[bytes, list[tuple[bytes, float]]] = {
    b"linear": [(b"gemm", 8), (b"bias", 1)],
    b"attention": [(b"gemm", 6), (b"softmax", 2), (b"gemm", 6)],
    b"linear_backward": [(b"gemm", 8), (b"gemm", 9), (b"reduce", 1)],
    b"layer_norm": [(b"reduce", 1), (b"elementwise", 2)],
    b"add": [(b"elementwise", 2)],
    b"mul": [(b"elementwise", 1.5)],
    b"gelu": [(b"gelu", 2.5)],
    b"dropout": [(b"random", 1), (b"elementwise", 1)],
    b"embedding": [(b"gather", 1.2)],
    b"copy": [(b"elementwise", 0.3)],
    b"fill": [(b"fill", 0.2)],
    b"clip_gradients": [(b"norm", 30), (b"reduce", 1), (b"scale", 20)],
}


class Made(NamedTuple):
    activities: int
    per_second: float = 0
    collector_ns: int = 0


def compile_c(name: str, folder: str | Path) -> str:
    """Returns the library, made of the C file of that name beside this one."""
    source, library = Path(__file__).with_name(f"{name}.c"), f"{folder}/{name}.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    return library


class Load:
    def __init__(self) -> None:
        # Global, so that load.c finds their functions.
        self._gpu = ctypes.CDLL(os.environ["KINESTREAM_LIBCUPTI"], ctypes.RTLD_GLOBAL)
        self._collector = ctypes.CDLL(os.environ["KINESTREAM_COLLECTOR"], ctypes.RTLD_GLOBAL)
        with tempfile.TemporaryDirectory() as folder:
            self._library = ctypes.CDLL(compile_c("load", folder))
        self._autograd = ThreadPoolExecutor(1)
        self._serials, self._steps = itertools.count(), itertools.count()
        self._autograd_cpu_ns = 0
        self._graphs: list[c_void_p] = []
        self._gpu.standin_end_capture.restype = c_void_p
        self._gpu.standin_init()

    def _phase(self, name: bytes, launches: int, from_ns: int, origin: int) -> None:
        began_ns = time.thread_time_ns()
        self._collector.ks_annotate(name, None)
        launch_ns = STEP_NS // (2 * launches)
        self._library.run_phase(
            _KERNELS, _OPS, _NAMES, launches, launch_ns, c_int64(from_ns), origin
        )
        self._collector.ks_end(name)
        if origin:
            self._autograd_cpu_ns += time.thread_time_ns() - began_ns

    @contextlib.contextmanager
    def _op(self, name: bytes) -> Iterator[None]:
        self._collector.ks_begin(ctypes.byref(Span(key=1, name=name, sequence=-1, kind=1)))
        yield
        self._collector.ks_end(c_void_p(1))

    def _step(self, launches: int, from_ns: int, fresh_names: int) -> int:
        self._collector.ks_annotate(step := b"ProfilerStep#%d" % next(self._steps), None)
        self._phase(b"forward", launches, from_ns, 0)
        backward = b"backward", launches, from_ns + STEP_NS // 2, threading.get_native_id()
        self._autograd.submit(self._phase, *backward).result()
        spans = [b"request %d" % next(self._serials) for _ in range(fresh_names)]
        for name in (*spans, b"probe", b"Optimizer.step#SGD.step"):
            self._collector.ks_annotate(name, None)
            kernel = b"probe" if name == b"probe" else b"ncclDevKernel_AllReduce_Sum_f32"
            self._gpu.standin_launch(kernel, 20, c_int64(20_000))
            self._collector.ks_end(name)
        self._collector.ks_end(step)
        return 12 * launches + 3 + 3 * (fresh_names + 2)

    def train(self, rate: float, seconds: float, fresh_names: int = 0, ids_left: int = 0) -> Made:
        """With `ids_left`, CUPTI's correlation ids wrap after that many more."""
        launches = max(round(rate * STEP_NS / 12e9), 1)
        if ids_left:
            self._gpu.standin_set(b"correlation", c_int64((1 << 32) - ids_left))
        made, began_ns, before_ns = 0, time.monotonic_ns(), self._collector_ns()
        for at in range(round(seconds * 1e9 / STEP_NS)):
            made += self._step(launches, began_ns + at * STEP_NS, fresh_names)
        self._gpu.standin_wait()
        self._collector.ks_flush()
        per_second = made * 1e9 / (time.monotonic_ns() - began_ns)
        return Made(made, per_second, self._collector_ns() - before_ns)

    def launch(self, seconds: int, as_graphs: bool, rate: int = _LAUNCH_RATE) -> Made:
        """Counts kernels. The eager ones have no op, which is the least that one can cost."""
        while len(self._graphs) < GRAPHS:
            self._gpu.standin_begin_capture(7)
            for name in _NODE_NAMES:
                with self._op(b"op of " + name):
                    self._gpu.standin_launch(name, 7, 1000)
            self._graphs.append(c_void_p(self._gpu.standin_end_capture(7)))
        turns, began_s = seconds * rate // NODES, time.monotonic()
        for turn in range(turns):
            if as_graphs:
                self._gpu.standin_replay(self._graphs[turn % GRAPHS], 7)
            else:
                for name in _NODE_NAMES:
                    self._gpu.standin_launch(name, 7, 1000)
            time.sleep(max(began_s + (turn + 1) * NODES / rate - time.monotonic(), 0))
        self._gpu.standin_wait()
        self._collector.ks_flush()
        return Made(turns * NODES)

    def run_model(self, steps: int, kernel_ns: int, host_ns: int) -> None:
        """Steps of `_MODEL`. The GPU is waited for at the end of each."""
        durations, collector = random.Random(0), self._collector
        for number in range(steps):
            for op, kernels in _MODEL.items():
                if op == b"clip_gradients" and number % 10 != 9:
                    continue
                with self._op(op):
                    for kernel, length in kernels:
                        duration_ns = round(kernel_ns * length * durations.uniform(0.8, 1.2))
                        self._gpu.standin_launch(kernel, 7, c_int64(duration_ns))
                self._library.run_plain_ops(150)
                until_ns = time.monotonic_ns() + host_ns
                while time.monotonic_ns() < until_ns:
                    pass
            collector.ks_step(b'{"step":%d}' % number)
            self._gpu.standin_wait()
        collector.ks_flush()

    def _collector_ns(self) -> int:
        """The CPU time of the threads that decode CUPTI's buffers and ship."""
        return time.process_time_ns() - time.thread_time_ns() - self._autograd_cpu_ns


if __name__ == "__main__":
    load = Load()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(load, method)(**arguments)), flush=True)
