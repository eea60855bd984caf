"""A made-up training job on a simulated GPU, for the demo on a machine that has none."""

import contextlib
import itertools
import os
import random
from collections.abc import Iterator
from typing import Any

HEADER = {"kinestream": {"simulated": True}, "host_name": "simulated"}

_MAIN, _AUTOGRAD = 1, 2
_COMPUTE, _COMMUNICATION = 7, 20
_LAYERS = 6
# Op, the op inside it that launches, kernel, and its microseconds.
_LAYER = (
    ("aten::layer_norm", "aten::native_layer_norm", "sim_layer_norm_bf16", 210),
    ("aten::linear", "aten::addmm", "sim_gemm_bf16_128x256", 1500),
    (
        "aten::scaled_dot_product_attention",
        "aten::_flash_attention_forward",
        "sim_flash_attention",
        2100,
    ),
    ("aten::linear", "aten::addmm", "sim_gemm_bf16_256x128", 2600),
    ("aten::gelu", None, "sim_elementwise_gelu", 380),
    ("aten::add", None, "sim_elementwise_add", 160),
)


class _Job:
    def __init__(self) -> None:
        self.events: list[dict[str, Any]] = []
        self._random = random.Random(7)
        self._ids = itertools.count(1)
        self._now_us = 0
        self._free_at_us = {_COMPUTE: 0, _COMMUNICATION: 0}
        self._op_id = 0
        self._tid = _MAIN

    def _about(self, microseconds: int) -> int:
        return max(round(microseconds * self._random.uniform(0.9, 1.15)), 1)

    @contextlib.contextmanager
    def _span(self, name: str, category: str = "cpu_op", **args: Any) -> Iterator[None]:
        start_us, outer_op = self._now_us, self._op_id
        if category == "cuda_runtime":
            args["External id"] = outer_op
        else:
            args["External id"] = next(self._ids)
            self._op_id = args["External id"] if category == "cpu_op" else outer_op
        self._now_us += self._about(25)
        yield
        self._now_us += self._about(15)
        self._op_id = outer_op
        self._emit(category, name, os.getpid(), self._tid, start_us, self._now_us - start_us, args)

    def _emit(
        self, category: str, name: str, pid: int, tid: int, ts: int, dur: int, args: dict[str, Any]
    ) -> None:
        self.events.append(
            {
                "ph": "X",
                "cat": category,
                "name": name,
                "pid": pid,
                "tid": tid,
                "ts": ts,
                "dur": dur,
                "args": args,
            }
        )

    def _launch(self, name: str, microseconds: int, stream: int = _COMPUTE, **args: Any) -> None:
        category, call = (
            ("gpu_memcpy", "cudaMemcpyAsync") if "bytes" in args else ("kernel", "cudaLaunchKernel")
        )
        correlation = next(self._ids)
        with self._span(call, "cuda_runtime", correlation=correlation):
            start_us = max(self._now_us, self._free_at_us[stream], self._free_at_us[_COMPUTE]) + 2
        duration_us = self._about(microseconds)
        self._free_at_us[stream] = start_us + duration_us
        args |= {"device": 0, "stream": stream, "correlation": correlation}
        self._emit(category, name, 0, stream, start_us, duration_us, args)

    def _forward(self) -> None:
        for op, inner, kernel, microseconds in _LAYER * _LAYERS:
            with self._span(op, "cpu_op", **{"Sequence number": next(self._ids)}):
                with self._span(inner) if inner else contextlib.nullcontext():
                    self._launch(kernel, microseconds)
            self._now_us += self._about(300)

    def _backward(self) -> None:
        self._tid = _AUTOGRAD
        for _ in range(_LAYERS):
            for op, inner, kernel, microseconds in reversed(_LAYER):
                node = op.removeprefix("aten::").title().replace("_", "") + "Backward0"
                with self._span(f"autograd::engine::evaluate_function: {node}"):
                    with self._span(f"{(inner or op).removesuffix('_forward')}_backward"):
                        self._launch(kernel.replace("sim_", "sim_backward_"), 2 * microseconds)
                self._now_us += self._about(500)
            with self._span("autograd::engine::evaluate_function: AccumulateGrad"):
                with self._span("c10d::allreduce_"):
                    self._launch("sim_nccl_AllReduce_Sum_bf16", 7000, _COMMUNICATION)
        self._tid = _MAIN
        self._free_at_us[_COMPUTE] = max(self._free_at_us.values())

    def step(self, loader_stalls: bool) -> None:
        with self._span("train_step", "user_annotation"):
            with self._span("load_batch", "user_annotation"):
                self._now_us += self._about(110_000 if loader_stalls else 9_000)
                with self._span("aten::to"), self._span("aten::copy_"):
                    self._launch("Memcpy HtoD (Pinned -> Device)", 2400, bytes=50_331_648)
            with self._span("forward", "user_annotation"):
                self._forward()
            with self._span("backward", "user_annotation"):
                self._backward()
            with self._span("Optimizer.step#AdamW.step", "user_annotation"):
                with self._span("aten::_fused_adamw_"):
                    self._launch("sim_fused_adamw", 6000)
            with self._span("aten::item"), self._span("cudaStreamSynchronize", "cuda_runtime"):
                self._now_us = max(self._now_us, *self._free_at_us.values())


def simulated_events(steps: int = 24) -> list[dict[str, Any]]:
    """The Chrome events of some steps. Now and then the data loader stalls, and the GPU idles."""
    job = _Job()
    for number in range(steps):
        job.step(loader_stalls=number % 8 == 5)
    names = [
        ("process_name", 0, "demo"),
        ("thread_name", _MAIN, "main"),
        ("thread_name", _AUTOGRAD, "autograd"),
    ]
    return job.events + [
        {"ph": "M", "name": what, "pid": os.getpid(), "tid": tid, "args": {"name": name}}
        for what, tid, name in names
    ]
