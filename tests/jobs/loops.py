"""Training loops of unusual shapes, or the scripts that it is given, each in a child."""

import json
import multiprocessing
import runpy
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import torch._dynamo  # which the first optimizer would import in each child

torch.set_num_threads(1)
ONE = torch.ones(2, 4)


def two_optimizers_in_shards():
    model = torch.nn.Linear(4, 4)
    optimizers = [torch.optim.SGD([parameter]) for parameter in model.parameters()]
    for _ in range(12):
        time.sleep(0.04)
        model(ONE).sum().backward()
        for optimizer in optimizers * 3:
            optimizer.step()


def skips_with_accumulation():
    model, scaler = torch.nn.Linear(4, 1), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters())
    for number in range(12):
        for _ in range(2):
            time.sleep(0.05)
            scaler.scale(model(ONE).sum() * (torch.inf if number in (0, 7, 8) else 1)).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()


def functional_descent():
    weights = torch.ones(4, requires_grad=True)
    for _ in range(12):
        time.sleep(0.04)
        (gradient,) = torch.autograd.grad((ONE * weights).sum(), weights)
        weights = (weights - gradient).detach().requires_grad_()


class Timed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        time.sleep(0.04)
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        time.sleep(0.06)
        return gradient


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield time.sleep(0.08) or ONE


def phases_in_a_pool():
    """80 ms of data, 40 forward, 60 backward, 20 in the optimizer and 30 elsewhere."""

    def train():
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters())
        optimizer.register_step_pre_hook(lambda *_: time.sleep(0.02))
        for _, rows in zip(range(12), torch.utils.data.DataLoader(Rows()), strict=False):
            time.sleep(0.03)
            Timed.apply(model(rows)).sum().backward()
            optimizer.step()

    for _ in range(100):  # the first thread has ops too
        ONE.sum()
    ThreadPoolExecutor().submit(train).result()


OWN = two_optimizers_in_shards, skips_with_accumulation, functional_descent, phases_in_a_pool
loops = {Path(path).stem: partial(runpy.run_path, path) for path in sys.argv[1:]}
pids = {}
for name, loop in (loops or {loop.__name__: loop for loop in OWN}).items():
    (child := multiprocessing.get_context("fork").Process(target=loop)).start()
    pids[name] = child.pid
    child.join()
print(json.dumps(pids))
