"""A parallel job with a planted cause, for torchrun with four ranks. Usage: SHAPE CAUSE[,CAUSE...]

SHAPE is fsdp, mesh (2 x 2) or pipeline (of four stages). Each cause lasts for STEPS steps, and
"none" is the healthy twin. Rank 0 prints each one's mean step by the job's own clock, as JSON.
With DEVICE=cuda it runs on the simulated GPU.
"""

import contextlib
import gc
import json
import os
import random
import socket
import stat
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

RANK, RANKS, WIDTH = int(os.environ["RANK"]), 4, 16
STEPS, ON_GPU = int(os.environ.get("STEPS", 16)), os.environ.get("DEVICE") == "cuda"
DEVICE = torch.device("cuda", RANK) if ON_GPU else torch.device("cpu")
KERNEL_NS = 4_000_000 if sys.argv[1] == "pipeline" else 10_000_000
SO_MAX_PACING_RATE = 47
cause, dice = "none", random.Random(1)


def tokenize():
    time.sleep(0.3)


def attend_to_a_long_sequence():
    time.sleep(0.3)


def slow_head():
    time.sleep(0.03)


def compute(seconds):
    if not ON_GPU:
        time.sleep(seconds)


def collect():
    gc.collect()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, hidden):
        compute(0.08)
        return hidden + self.down(self.up(hidden).relu())


class Stage(nn.Linear):
    def forward(self, hidden):
        compute(0.015 * (4 if cause == "bubble" else 1))
        if cause == "stage" and RANK == RANKS - 1:
            slow_head()
        return super().forward(hidden)


def sharded(shape):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    model = nn.Sequential(Block(), Block()).to(DEVICE)
    mesh = init_device_mesh(DEVICE.type, shape, mesh_dim_names=("dp", "tp")[: len(shape)])
    for block in model:
        if len(shape) > 1:
            plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
            parallel.parallelize_module(block, mesh["tp"], plan)
        fully_shard(block, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    return model, lambda: model(torch.ones(4, WIDTH, device=DEVICE)).pow(2).mean().backward()


def pipeline():
    """The shapes are given, since finding them out takes arithmetic on the GPU."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model, schedules = Stage(WIDTH, WIDTH).to(DEVICE), {}
    for microbatches in (4, 16):
        edges = (
            torch.empty(2, WIDTH, requires_grad=RANK > 0),
            torch.empty(2, WIDTH).requires_grad_(),
        )
        stage = PipelineStage(model, RANK, RANKS, DEVICE, *edges)
        schedules[microbatches] = Schedule1F1B(stage, microbatches, loss_fn=nn.MSELoss())

    def forward_and_backward():
        microbatches = 4 if cause == "bubble" else 16
        batch = torch.ones(2 * microbatches, WIDTH, device=DEVICE)
        given = ([batch] if RANK == 0 else []), ({"target": batch} if RANK == RANKS - 1 else {})
        schedules[microbatches].step(*given[0], **given[1])

    return model, forward_and_backward


def set_the_gpu_up():
    import sim

    sim.set_kernel_time(
        "gemm", KERNEL_NS * {"gpu": 3 if RANK == 2 else 1, "bubble": 4}.get(cause, 1)
    )
    # In the mesh, ranks 1 and 3 gather their shards from each other.
    sim.set_kernel_time("AllGather", 40_000_000 if cause == "link" and RANK % 2 else 500_000)


def throttle_gloo():
    """The kernel paces the sockets between ranks 1 and 3."""
    own = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                connection = socket.socket(fileno=os.dup(descriptor))
                own[connection.getsockname(), connection.getpeername()] = connection
    everyones = [None] * RANKS
    dist.all_gather_object(everyones, list(own))
    for (here, there), connection in own.items():
        if RANK % 2 and (there, here) in everyones[4 - RANK]:
            connection.setsockopt(socket.SOL_SOCKET, SO_MAX_PACING_RATE, 40_000)


def step(forward_and_backward, optimizer):
    late = dice.randrange(RANKS)
    if cause == "host" and RANK == 3:
        tokenize()
    if cause == "uneven" and late == RANK:
        attend_to_a_long_sequence()
    if cause == "gc" and late == RANK:
        collect()
    forward_and_backward()
    optimizer.step()
    optimizer.zero_grad()
    if ON_GPU:
        torch.cuda.synchronize()


if __name__ == "__main__":
    torch.set_num_threads(1)
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if ON_GPU else "gloo", device_id=DEVICE if ON_GPU else None)
    shapes = {"fsdp": lambda: sharded((4,)), "mesh": lambda: sharded((2, 2)), "pipeline": pipeline}
    model, forward_and_backward = shapes[sys.argv[1]]()
    optimizer, measured = torch.optim.SGD(model.parameters(), 0.01), {}
    for cause in ["none", *sys.argv[2].split(",")]:
        if ON_GPU:
            set_the_gpu_up()
        elif cause == "link":  # which lasts, and so comes last
            throttle_gloo()
        is_warm, began = bool(measured), time.perf_counter_ns()
        for _ in range(STEPS if is_warm else 3):
            step(forward_and_backward, optimizer)
        measured[cause] = (time.perf_counter_ns() - began) // STEPS
    if RANK == 0:
        print(json.dumps(measured))
    dist.destroy_process_group()
