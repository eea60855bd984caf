"""A simulated training job, at any rate. Run under an agent, with the stand-in libcupti.

Each line of input has the arguments of `run` or `run_model`, and gets one line back.
"""

import ctypes
import functools
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_char_p, c_int64, c_void_p
from pathlib import Path

from ...sources.collector.job.library import Span

STEP_NS = 100_000_000
_TEMPLATE = b"at::native::Tile<float, 128>, " * 9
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


class _Parts(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("begin", "end", "call", "launch")),
        *((name, POINTER(c_char_p)) for name in ("kernels", "ops")),
        *((name, c_int64) for name in ("kernel_count", "op_count", "launch_ns", "sequence")),
    )


def _compiled() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), f"{folder}/load.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        return ctypes.CDLL(library)


@functools.cache
def _names(form: bytes, count: int) -> "ctypes.Array[c_char_p]":
    return (c_char_p * count)(*(form % number for number in range(count)))


class Load:
    def __init__(self) -> None:
        self._gpu = gpu = ctypes.CDLL(os.environ["KINESTREAM_LIBCUPTI"])
        self._collector = collector = ctypes.CDLL(os.environ["KINESTREAM_COLLECTOR"])
        functions = collector.ks_begin, collector.ks_end, gpu.standin_call, gpu.standin_launch
        self._parts = _Parts(*(ctypes.cast(one, c_void_p) for one in functions))
        self._library = _compiled()
        self._autograd = ThreadPoolExecutor(1)
        self._serials, self._steps = itertools.count(), itertools.count()
        self._cpu_ns = 0  # of the second thread
        gpu.standin_init()

    def _phase(self, name: bytes, launches: int, from_ns: int, origin: int) -> None:
        began_ns = time.thread_time_ns()
        self._collector.ks_annotate(name, None)
        self._library.run_phase(
            ctypes.byref(self._parts), c_int64(launches), c_int64(from_ns), origin
        )
        self._collector.ks_end(name)
        self._cpu_ns += (time.thread_time_ns() - began_ns) * bool(origin)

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

    def run(
        self, rate: float, seconds: float, names: int = 400, fresh_names: int = 0, ids_left: int = 0
    ) -> dict[str, int]:
        """With `ids_left`, CUPTI's correlation ids wrap after that many more."""
        parts, launches = self._parts, max(round(rate * STEP_NS / 12e9), 1)
        parts.kernels = _names(b"void kernel_%%d<%b>(float*)" % _TEMPLATE, names)
        parts.ops = _names(b"aten::op_%d", names // 4)
        parts.kernel_count, parts.op_count = names, names // 4
        parts.launch_ns = STEP_NS // (2 * launches)
        if ids_left:
            self._gpu.standin_set(b"correlation", c_int64((1 << 32) - ids_left))
        steps, began_ns, before_ns = (
            round(seconds * 1e9 / STEP_NS),
            time.monotonic_ns(),
            self._theirs(),
        )
        made = sum(
            self._step(launches, began_ns + at * STEP_NS, fresh_names) for at in range(steps)
        )
        self._gpu.standin_wait()
        self._collector.ks_flush()
        return {
            "made": made,
            "wall_ns": time.monotonic_ns() - began_ns,
            "collector_ns": self._theirs() - before_ns,
        }

    def run_model(self, steps: int, kernel_ns: int, host_ns: int) -> None:
        """Steps of `_MODEL`. The GPU is waited for at the end of each."""
        durations, collector = random.Random(0), self._collector
        for number in range(steps):
            for op, kernels in _MODEL.items():
                if op == b"clip_gradients" and number % 10 != 9:
                    continue
                collector.ks_begin(ctypes.byref(Span(1, op, None, -1, 0, 1)))  # a CPU op
                for kernel, length in kernels:
                    duration_ns = round(kernel_ns * length * durations.uniform(0.8, 1.2))
                    self._gpu.standin_launch(kernel, 7, c_int64(duration_ns))
                collector.ks_end(c_void_p(1))
                self._library.run_plain_ops(ctypes.byref(self._parts), c_int64(150))
                until_ns = time.monotonic_ns() + host_ns
                while time.monotonic_ns() < until_ns:
                    pass
            collector.ks_step(b'{"step":%d}' % number)
            self._gpu.standin_wait()
        collector.ks_flush()

    def _theirs(self) -> int:
        """The CPU time of the threads that decode CUPTI's buffers and ship."""
        return time.process_time_ns() - time.thread_time_ns() - self._cpu_ns


if __name__ == "__main__":
    load = Load()
    for line in sys.stdin:
        asked = json.loads(line)
        print(json.dumps(getattr(load, asked.pop("do", "run"))(**asked)), flush=True)
