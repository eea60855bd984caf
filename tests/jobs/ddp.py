"""Data-parallel training on gloo. The rank named by SLOW or STUCK is made so."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
data = torch.utils.data.DataLoader(torch.ones(40, 16), num_workers=int(rank == 1))
for step, inputs in enumerate(data):
    with torch.profiler.record_function("augment"):
        time.sleep(0.1 if os.environ.get("SLOW") == str(rank) else 0.04)
    while os.environ.get("STUCK") == str(rank) and step == 5 and not Path("go-on").exists():
        time.sleep(0.05)
    model(inputs).sum().backward()
    optimizer.step()
dist.destroy_process_group()
