"""Forks ranks after `import torch`, which is quicker than torchrun."""

import os

import torch
import torch.distributed as dist


def run(main, count=2):
    def run_rank(rank):
        torch.cuda.set_device(rank)
        meeting = f"file://{os.path.abspath('ranks')}"
        device = torch.device("cuda", rank)
        dist.init_process_group("nccl", meeting, rank=rank, world_size=count, device_id=device)
        main(rank)
        torch.cuda.synchronize()
        dist.destroy_process_group()

    torch.multiprocessing.start_processes(run_rank, nprocs=count, start_method="fork")


def ones(count, dtype=torch.float32):
    return torch.ones(count, dtype=dtype, device="cuda")
