"""A training loop on the simulated GPU, run once for each fault that is named, in a child each."""

import ctypes
import gc
import os
import sys
import time
from pathlib import Path

import sim
import torch
import torch._dynamo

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


def train(fault):
    ctypes.CDLL("libcuda.so.1").cuInit(0)
    sim.launch_from_torch_ops()
    linear_ns = ctypes.c_int64(200 if fault == "launch_bound" else 20 * MS)
    ctypes.CDLL(os.environ["TORCH_GPU"]).act_like_cuda(sim.gpu.standin_wait, linear_ns)
    sim.set_knobs(pageable=fault == "pageable_copies")
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    compiled = torch.compile(scale, backend="eager", dynamic=False)
    for step, batch in enumerate(torch.utils.data.DataLoader(Samples(fault))):
        sim.memcpy(1 << 26, ns=10 * MS * (fault != "launch_bound"))
        loss = compiled(model(batch), step % 6 if fault == "recompilation" else 0).sum()
        loss.backward()
        # On the stream of the compute, nothing hides it.
        stream = 7 if fault == "exposed_communication" else 20
        sim.launch("ncclDevKernel_AllReduce", stream, 6 * MS * (fault != "launch_bound"))
        if fault == "sync":
            loss.item()
            time.sleep(0.03)
        if fault == "gc" and step % 4 == 2:
            gc.unfreeze()
            gc.collect()
        for _ in range(1000 * (fault == "launch_bound")):
            batch = batch + 1
        if not step and fault == "none":
            sim.launch("warm_up", ns=300 * MS)  # a lead, for when the host is held up
        optimizer.step()
        if HEAT.exists():
            sim.wait()
        elif step >= STEPS:
            break
    sim.wait()


torch.set_num_threads(1)
torch.compile(lambda values: values + 1, backend="eager")(torch.ones(1))
gc.freeze()
for fault in sys.argv[1:]:
    if fault == "throttling":
        HEAT.touch()  # the test removes it
    if not (pid := os.fork()):
        train(fault)
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0
    print(fault, pid, flush=True)
