"""Replays a CUDA graph of a thousand kernels. Usage: REPLAYS"""

import sys
import time

import torch

value, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
value.add_(1)
with torch.cuda.graph(graph):
    for _ in range(1000):
        value.add_(1)
torch.cuda.synchronize()
started = time.monotonic()
for launches in range(1, int(sys.argv[1]) + 1):
    graph.replay()
    if launches % 10 == 0:  # 300,000 kernels a second, which one agent can take
        torch.cuda.synchronize()
        time.sleep(max(started + launches / 300 - time.monotonic(), 0))
torch.cuda.synchronize()
print("done", flush=True)
