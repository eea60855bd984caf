"""Three stalls for a trainer. Each adds up its own time, which the job prints at its end."""

import collections
import json
import multiprocessing
import time

import torch

STEPS = 30
spent_ns = collections.Counter()
collated_ns = multiprocessing.Value("q")


def collate(items):
    began = time.time_ns()
    time.sleep(0.05)  # collate
    collated_ns.value += time.time_ns() - began
    return torch.utils.data.default_collate(items)


def upload_metrics():
    began = time.time_ns()
    time.sleep(0.3)  # upload_metrics
    spent_ns["upload_metrics"] += time.time_ns() - began


def write_checkpoint():
    began = time.time_ns()
    time.sleep(1.2)  # write_checkpoint
    spent_ns["write_checkpoint"] += time.time_ns() - began


def dataset():
    tokens = torch.randint(64, (2 * STEPS, 8))
    return [{"input_ids": one, "labels": one} for one in tokens]


def tell():
    print(json.dumps(spent_ns | {"collate": collated_ns.value}))
