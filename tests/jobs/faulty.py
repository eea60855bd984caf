"""A training loop for the CUDA build, run once for each fault that is named, in a child each."""

import gc
import os
import sys
import time
from pathlib import Path

import sim
import torch
import torch._dynamo
import torch.distributed as dist

STEPS, MS = 8, 10**6
HEAT = Path("overheated")


class Samples(torch.utils.data.Dataset):
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 1 << 20

    def __getitem__(self, _):
        if self.fault == "data_loading":
            time.sleep(0.05)
        return torch.ones(4)


def scale(values, step):
    for _ in range(step + 1):  # a new number makes a new graph
        values = values + 1
    return values


def compile_slowly(graph, _):
    time.sleep(0.1)  # longer than the work that the GPU has queued
    return graph


def train(fault):
    # Compiling starts CUDA, so it cannot be warmed up before the fork.
    torch.compile(lambda values: values + 1, backend="eager")(torch.ones(1))
    gc.freeze()
    dist.init_process_group("nccl", Path(fault).absolute().as_uri(), rank=0, world_size=1)
    if fault != "launch_bound":
        sim.set_kernel_time("gemm", 10 * MS)
        sim.set_kernel_time("AllReduce", 6 * MS)
    upload = torch.empty(1 if fault == "launch_bound" else 10**8, dtype=torch.uint8)
    upload = upload if fault == "pageable_copies" else upload.pin_memory()
    model, gradient = torch.nn.Linear(4, 4).cuda(), torch.ones(4, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    compiled = torch.compile(scale, backend=compile_slowly, dynamic=False)
    for step, _ in enumerate(torch.utils.data.DataLoader(Samples(fault))):
        batch = upload.cuda(non_blocking=True).new_ones(2, 4, dtype=torch.float32)
        loss = compiled(model(batch), step % 6 if fault == "recompilation" else 0).sum()
        reducing = dist.all_reduce(gradient, async_op=True)
        if fault == "exposed_communication":
            reducing.wait()
        loss.backward()
        if fault == "sync":
            loss.item()
            time.sleep(0.03)
        if fault == "gc" and step % 4 == 2:
            gc.unfreeze()
            gc.collect()
        for _ in range(1000 * (fault == "launch_bound")):
            batch = batch + 1
        if not step and fault == "none":
            torch.cuda._sleep(300 * MS)  # a lead, for when the host is held up
        optimizer.step()
        if HEAT.exists():
            torch.cuda.synchronize()
        elif step >= STEPS:
            break
    torch.cuda.synchronize()
    dist.destroy_process_group()


torch.set_num_threads(1)
gc.freeze()
for fault in sys.argv[1:]:
    if fault == "throttling":
        HEAT.touch()  # the test removes it
    if not (pid := os.fork()):
        train(fault)
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0
    print(fault, pid, flush=True)
