"""Small PyTorch jobs, on a GPU if there is one. Run by path, with the job's own Python.

Usage: time SECONDS NAME...      print the step time of each, as JSON
       trace PATH|- NAME...      run each once in a span; under torch.profiler if given a PATH
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import statistics
import sys
import time
from typing import Any, Callable

torch: Any = importlib.import_module("torch")
HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
Work = Callable[[], object]


def eager() -> Work:
    """Training of a transformer layer. On a GPU, the GPU is what it waits for."""
    width, shape = (1024, (16, 512)) if HAS_GPU else (128, (4, 64))
    model = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
    model, inputs = model.to(DEVICE), torch.ones(*shape, width, device=DEVICE)
    return lambda: model(inputs).sum().backward()


def launch_bound() -> Work:
    """Ops so small that the time goes to issuing them."""
    value = torch.zeros(8, device=DEVICE)
    return lambda: [value.add_(1) for _ in range(500)]


def graph() -> Work:
    work, captured = launch_bound(), torch.cuda.CUDAGraph()
    work()
    with torch.cuda.graph(captured):
        work()
    return lambda: (captured.replay(), work)  # the graph's tensor lives as long as `work`


def triton() -> Work:
    # With its pool of compilers, torch 2.11 can wait five minutes before it exits.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    compiled, inputs = torch.compile(lambda x: x.sin() * 2 + 1), torch.ones(4096, device=DEVICE)
    return lambda: compiled(inputs)


def copies() -> Work:
    host = torch.ones(1 << 20).pin_memory()

    def work() -> None:
        with torch.cuda.nvtx.range("copying"):
            host.cuda(non_blocking=True).clone().cpu()

    return work


def _step(work: Work, name: str) -> None:
    with torch.profiler.record_function(name):
        work()
        if HAS_GPU:
            torch.cuda.synchronize()


def _mean_step_s(work: Work, seconds: float) -> float:
    began, steps = time.perf_counter(), 0
    while not steps or time.perf_counter() < began + seconds:
        _step(work, "Optimizer.step#Measured.step")  # so that kinestream sees steps
        steps += 1
    return (time.perf_counter() - began) / steps


def main(mode: str, argument: str, *names: str) -> None:
    torch.set_num_threads(1)
    works = {name: globals()[name]() for name in names if HAS_GPU or name != "graph"}
    for work in [*works.values()] * 3:
        _step(work, "warming up")
    if mode == "time":
        # The first turns are for a budget to settle.
        turns = {
            name: [_mean_step_s(work, float(argument) / 8) for _ in range(8)][3:]
            for name, work in works.items()
        }
        found = {
            "torch": str(torch.__version__),
            "gpu": torch.cuda.get_device_name() if HAS_GPU else None,
            "step_s": {name: statistics.median(own) for name, own in turns.items()},
        }
        print(json.dumps(found))
        return
    with contextlib.nullcontext() if argument == "-" else torch.profiler.profile() as profiler:
        for name, work in works.items():
            _step(work, f"measured {name}")
    if profiler:
        profiler.export_chrome_trace(argument)


if __name__ == "__main__":
    main(*sys.argv[1:])
