"""One rank of a parallel job, for torchrun. Usage: ddp|fsdp|pipeline STEPS

With STRAGGLER, that rank's loader is slow. With KINETO, torch.profiler writes to that folder.
"""

import contextlib
import os
import sys
import time

import sim
import torch
import torch.distributed as dist
from model import BATCH, LENGTH, VOCABULARY, WIDTH, loss_of, transformer
from torch.profiler import record_function

RANK, MICROBATCHES = int(os.environ["RANK"]), 4


def data_parallel(model):
    def forward_and_backward(tokens):
        with record_function("fwd"):
            loss = loss_of(model(tokens), tokens)
        with record_function("bwd"):
            loss.backward()

    return model, forward_and_backward


def ddp():
    return data_parallel(
        torch.nn.parallel.DistributedDataParallel(transformer(), bucket_cap_mb=0.2)
    )


def fsdp():
    from torch.distributed.fsdp import fully_shard

    model = transformer()
    for block in model[1:-1]:
        fully_shard(block)
    return data_parallel(fully_shard(model))


def pipeline():
    """Of two stages. The shapes are given, since finding them out takes arithmetic on the GPU."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    part, size = transformer()[2 * RANK : 2 * RANK + 2], (BATCH // MICROBATCHES, LENGTH)
    edges = [
        torch.empty(size, dtype=torch.long),
        *(torch.empty(*size, width, requires_grad=True) for width in (WIDTH, VOCABULARY)),
    ]
    stage = PipelineStage(part, RANK, 2, torch.device("cuda", RANK), *edges[RANK : RANK + 2])
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=loss_of)
    return part, lambda tokens: schedule.step(target=tokens) if RANK else schedule.step(tokens)


def augment():
    time.sleep(0.3)


def train(parallelise, steps):
    model, forward_and_backward = parallelise()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        if os.environ.get("STRAGGLER") == str(RANK):
            augment()
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH)).pin_memory().cuda(non_blocking=True)
        forward_and_backward(tokens)
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()


torch.cuda.set_device(RANK)
dist.init_process_group("nccl", device_id=torch.device("cuda", RANK))
# The GPU sets the pace, as in a healthy job, so a busy host makes no straggler.
sim.set_kernel_time("gemm", 4_000_000 if "STRAGGLER" in os.environ else 12_000_000)
folder = os.environ.get("KINETO")
with torch.profiler.profile() if folder else contextlib.nullcontext() as profiler:
    train(globals()[sys.argv[1]], int(sys.argv[2]))
if folder:
    profiler.export_chrome_trace(f"{folder}/{RANK}.json")
dist.destroy_process_group()
