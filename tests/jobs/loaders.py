"""DataLoaders with one fault each, and their fixed twins. Each runs in a process of its own."""

import fcntl
import os
import sys
import time

import kinestream
import torch
from torch.utils.data import DataLoader

SECONDS = 5


def compute():
    began = time.process_time()
    while time.process_time() - began < 0.02:
        pass


def queue_for_a_device():
    with open("device.lock", "w") as device:
        fcntl.flock(device, fcntl.LOCK_EX)
        time.sleep(0.1)


def fetch():
    time.sleep(0.2)


def pin(_):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def open_files(_):
    time.sleep(0.6)


class Samples:
    def __init__(self, load, count):
        self.load, self.count = load, count

    def __len__(self):
        return self.count

    def __getitem__(self, _):
        self.load()
        return torch.zeros(4)


def loader(load=lambda: None, count=10**6, **options):
    return DataLoader(Samples(load, count), **options)


LOADERS = {
    "no_workers": loader(fetch),
    "few_workers": loader(fetch, num_workers=1),
    "enough_workers": loader(fetch, num_workers=4),
    "one_core": loader(compute, num_workers=3, worker_init_fn=pin),
    "one_device": loader(queue_for_a_device, num_workers=4),
    "restarts": loader(count=4, num_workers=1, worker_init_fn=open_files),
    "persistent": loader(
        count=16, num_workers=1, worker_init_fn=open_files, persistent_workers=True
    ),
}


def train(name):
    step_s, deadline = 0.002 if name.startswith("one_") else 0.1, None
    while True:
        for _ in LOADERS[name]:
            time.sleep(step_s)
            kinestream.step()
            deadline = deadline or time.monotonic() + SECONDS
            if time.monotonic() > deadline:
                return


train(sys.argv[1])
