"""A made-up training job on simulated GPUs, for the demo on a machine that has none.

One rank augments its data slowly, and all of them wait for a checkpoint now and then.
"""

import contextlib
import itertools
import random
from collections.abc import Generator, Iterator
from typing import Any

RANKS, _SLOW_RANK = 4, 2
_STEPS, _CHECKPOINT_STEP = 48, 24
_MAIN, _AUTOGRAD = 1, 2
_COMPUTE, _COMMUNICATION = 7, 20
_LAYERS = 3
# Op, the op inside it that launches, kernel, and its microseconds.
_LAYER = (
    ("aten::layer_norm", "aten::native_layer_norm", "sim_layer_norm_bf16", 420),
    ("aten::linear", "aten::addmm", "sim_gemm_bf16_128x256", 3000),
    (
        "aten::scaled_dot_product_attention",
        "aten::_flash_attention_forward",
        "sim_flash_attention",
        4200,
    ),
    ("aten::linear", "aten::addmm", "sim_gemm_bf16_256x128", 5200),
    ("aten::gelu", None, "sim_elementwise_gelu", 760),
    ("aten::add", None, "sim_elementwise_add", 320),
)
_GRADIENTS = {
    "Collective name": "allreduce",
    "Process Group Name": "0",
    "Group size": RANKS,
    "In msg nelems": 200_000_000,
    "Out msg nelems": 200_000_000,
    "dtype": "BFloat16",
}
Event = dict[str, Any]
# It yields when it enters a collective, and is sent when the last rank has.
_Steps = Generator[int, int]


class _Rank:
    def __init__(self, rank: int) -> None:
        self.events: list[Event] = []
        self._rank, self._pid = rank, 1000 + rank
        self._random = random.Random(rank)
        self._ids, self._collectives = itertools.count(1), itertools.count(1)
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
        elif category != "python_function":
            args["External id"] = next(self._ids)
            self._op_id = args["External id"] if category == "cpu_op" else outer_op
        self._now_us += self._about(25)
        yield
        self._now_us += self._about(15)
        self._op_id = outer_op
        self._emit(category, name, self._pid, self._tid, start_us, self._now_us - start_us, args)

    def _run(self, frame: str, microseconds: int) -> None:
        with self._span(frame, "python_function"):
            self._now_us += self._about(microseconds)

    def _emit(
        self, category: str, name: str, pid: int, tid: int, ts: int, dur: int, args: dict[str, Any]
    ) -> None:
        place = {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid}
        self.events.append(place | {"ts": ts, "dur": dur, "args": args})

    def _launch(self, name: str, microseconds: int, stream: int = _COMPUTE, **args: Any) -> Event:
        category, call = (
            ("gpu_memcpy", "cudaMemcpyAsync") if "bytes" in args else ("kernel", "cudaLaunchKernel")
        )
        correlation = next(self._ids)
        with self._span(call, "cuda_runtime", correlation=correlation):
            start_us = max(self._now_us, self._free_at_us[stream], self._free_at_us[_COMPUTE]) + 2
        duration_us = self._about(microseconds)
        self._free_at_us[stream] = start_us + duration_us
        args |= {"device": self._rank, "stream": stream, "correlation": correlation}
        self._emit(category, name, self._rank, stream, start_us, duration_us, args)
        return self.events[-1]

    def _all_reduce(self) -> _Steps:
        with self._span("c10d::allreduce_"):
            said = _GRADIENTS | {"Seq": next(self._collectives)}
            kernel = self._launch("sim_nccl_AllReduce_Sum_bf16", 0, _COMMUNICATION, **said)
        self._free_at_us[_COMMUNICATION] = (yield kernel["ts"]) + 4000
        kernel["dur"] = self._free_at_us[_COMMUNICATION] - kernel["ts"]

    def _forward(self) -> None:
        for op, inner, kernel, microseconds in _LAYER * _LAYERS:
            with self._span(op, "cpu_op", **{"Sequence number": next(self._ids)}):
                with self._span(inner) if inner else contextlib.nullcontext():
                    self._launch(kernel, microseconds)
            self._now_us += self._about(600)

    def _backward(self) -> _Steps:
        self._tid = _AUTOGRAD
        for _ in range(_LAYERS):
            for op, inner, kernel, microseconds in reversed(_LAYER):
                node = op.removeprefix("aten::").title().replace("_", "") + "Backward0"
                with self._span(f"autograd::engine::evaluate_function: {node}"):
                    with self._span(f"{(inner or op).removesuffix('_forward')}_backward"):
                        self._launch(kernel.replace("sim_", "sim_backward_"), 2 * microseconds)
                self._now_us += self._about(1000)
            with self._span("autograd::engine::evaluate_function: AccumulateGrad"):
                yield from self._all_reduce()
        self._tid = _MAIN
        self._free_at_us[_COMPUTE] = max(self._free_at_us.values())

    def _step(self, number: int) -> _Steps:
        if number == _CHECKPOINT_STEP:
            self._run("train.py(88): save_checkpoint", 600_000)
        with self._span("load_batch", "user_annotation"):
            self._run("data.py(21): read_shard", 11_000)
            if self._rank == _SLOW_RANK:
                self._run("data.py(47): augment", 35_000)
            with self._span("aten::to"), self._span("aten::copy_"):
                self._launch("Memcpy HtoD (Pinned -> Device)", 2400, bytes=50_331_648)
        with self._span("forward", "user_annotation"):
            self._forward()
        with self._span("backward", "user_annotation"):
            yield from self._backward()
        with self._span("Optimizer.step#AdamW.step", "user_annotation"):
            with self._span("aten::_fused_adamw_"):
                self._launch("sim_fused_adamw", 6000)
        with self._span("train.py(71): log_loss", "python_function"):
            with self._span("aten::item"), self._span("cudaStreamSynchronize", "cuda_runtime"):
                self._now_us = max(self._now_us, *self._free_at_us.values())

    def train(self) -> _Steps:
        for number in range(_STEPS):
            with self._span("train.py(52): train_step", "python_function"):
                yield from self._step(number)
        names = ("process_name", 0, "demo"), ("thread_name", _MAIN, "main")
        self.events += (
            {"ph": "M", "name": what, "pid": self._pid, "tid": tid, "args": {"name": name}}
            for what, tid, name in (*names, ("thread_name", _AUTOGRAD, "autograd"))
        )


def header_of(rank: int) -> dict[str, Any]:
    ranks = {"rank": rank, "world_size": RANKS}
    return {"kinestream": {"simulated": True}, "host_name": "simulated", "distributedInfo": ranks}


def simulated_ranks() -> list[list[Event]]:
    """The Chrome events of each rank."""
    ranks = [_Rank(rank) for rank in range(RANKS)]
    running = [rank.train() for rank in ranks]
    entered_us = [next(steps) for steps in running]
    while entered_us:
        last_us, entered_us = max(entered_us), []
        for steps in running:
            with contextlib.suppress(StopIteration):
                entered_us.append(steps.send(last_us))
    return [rank.events for rank in ranks]
