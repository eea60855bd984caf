"""Data-parallel training on gloo. SLOW, STUCK and WORKER (has one) each name a rank."""

import os
import threading
import time

import torch
import torch.distributed as dist


def wait_for_weights():
    """Until there is a line of input."""
    lock = threading.Lock()
    lock.acquire()
    threading.Thread(target=lambda: (os.read(0, 1), lock.release())).start()
    lock.acquire()


rank = int(os.environ["RANK"])
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
workers = int(os.environ.get("WORKER") == str(rank))
for step, inputs in enumerate(torch.utils.data.DataLoader(torch.ones(40, 16), num_workers=workers)):
    with torch.profiler.record_function("augment"):
        time.sleep(0.1 if os.environ.get("SLOW") == str(rank) else 0.04)
    if os.environ.get("STUCK") == str(rank) and step == 5:
        wait_for_weights()
    model(inputs).sum().backward()
    optimizer.step()
dist.destroy_process_group()
