"""Four ranks, of which one stops the job in step 12. Usage: mesh|pipeline RANK FAULT...

Each fault gets a job of its name. As torchrun does, this ends all ranks once one has failed. It
also does so when it reads a line. With DEVICE=cuda it runs on the simulated GPU.
"""

import contextlib
import ctypes
import datetime
import os
import select
import signal
import sys
import threading
import time

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.fsdp
import torch.distributed.pipelining
import torch.distributed.tensor.parallel

SHAPE, CULPRIT, *FAULTS = sys.argv[1:]
FAULTY_STEP, STEPS, RANKS = 12, 16, 4
TIMEOUT = datetime.timedelta(seconds=float(os.environ.get("TIMEOUT", 600)))


def read_shard(fault):
    if fault == "exception":
        raise ValueError("corrupt sample 4711, from https://user:hunter2@example.org/shard")
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "segfault":
        ctypes.string_at(0)
    if fault == "lock":
        threading.Event().wait()
    if fault == "gil":
        ctypes.PyDLL(None).sleep(600)


def train(rank, fault):
    import planted_ranks as job

    job.compute = lambda _: None
    device = job.DEVICE if job.ON_GPU else None
    if device:
        torch.cuda.set_device(device)
    meeting = f"file://{os.path.abspath(fault)}.meeting"
    backend = "nccl" if device else "gloo"
    dist.init_process_group(backend, meeting, TIMEOUT, RANKS, rank, device_id=device)
    pair, _ = dist.new_subgroups(2, timeout=TIMEOUT)
    job.cause = "bubble"  # few microbatches
    model, forward_and_backward = job.sharded((2, 2)) if SHAPE == "mesh" else job.pipeline()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    try:
        for step in range(STEPS):
            now = fault if (rank, step) == (int(CULPRIT), FAULTY_STEP) else ""
            time.sleep(0.3 if step == FAULTY_STEP else 0.01)  # a kill loses the last 0.1 s
            read_shard(now)
            forward_and_backward()
            optimizer.step()
            optimizer.zero_grad()
            if now != "skip_in_pair":
                dist.all_reduce(
                    torch.ones(8 if now == "size_in_pair" else 4, device=device), group=pair
                )
            if now != "skip":
                dist.all_reduce(torch.ones(8 if now == "size" else 4, device=device))
            if device:
                torch.cuda.synchronize()
    finally:  # so the victims fail before an exception has reached Python's top
        if not device:
            dist.destroy_process_group()


def wait_and_clear_up(pids):
    while pids and not select.select([0], [], [], 0.1)[0]:
        ended = {
            pid: status for pid in pids for gone, status in [os.waitpid(pid, os.WNOHANG)] if gone
        }
        pids = [pid for pid in pids if pid not in ended]
        if any(ended.values()):
            break
    else:
        if pids:
            os.read(0, 1)
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    for pid in pids:
        os.waitpid(pid, 0)


torch.set_num_threads(1)
for fault in FAULTS:
    pids = []
    for rank in range(RANKS):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), KINESTREAM_JOB=fault)
        if not (pid := os.fork()):
            train(rank, fault)
            os._exit(0)
        pids.append(pid)
    wait_and_clear_up(pids)
    print(fault, flush=True)
