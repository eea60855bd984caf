"""Jobs for a physical GPU. Usage: NAME [TRACE], where TRACE asks for torch.profiler's trace."""

import sys
import time

import torch


def _model():
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    return layer.cuda(), torch.ones(8, 64, 256, device="cuda")


def _graph_of(kernels):
    value, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    value.add_(1)
    with torch.cuda.graph(graph):
        for _ in range(kernels):
            value.add_(1)
    return graph, value


def eager():
    model, inputs = _model()
    return lambda: model(inputs).sum().backward()


def triton():
    compiled, inputs = torch.compile(lambda x: x.sin() * 2 + 1), torch.ones(4096, device="cuda")
    return lambda: compiled(inputs)


def graph():
    captured = _graph_of(50)
    return lambda: captured[0].replay()


def copies():
    host = torch.ones(1 << 20).pin_memory()

    def work():
        with torch.cuda.nvtx.range("copying"):
            host.cuda(non_blocking=True).clone().cpu()

    return work


def long_graph_run():
    captured, _value = _graph_of(1000)
    torch.cuda.synchronize()
    started = time.monotonic()
    for launches in range(1, 30_001):
        captured.replay()
        if launches % 10 == 0:  # 300,000 kernels a second, which one agent can take
            torch.cuda.synchronize()
            time.sleep(max(started + launches / 300 - time.monotonic(), 0))


def timed():
    step, seconds = eager(), []
    for _ in range(11):
        started = time.perf_counter()
        for _ in range(200):
            step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    print(sorted(seconds)[5])


def measure(work):
    with torch.profiler.record_function("measured"):
        work()
        torch.cuda.synchronize()


if __name__ == "__main__" and (work := globals()[sys.argv[1]]()):
    for _ in range(3):
        work()
    torch.cuda.synchronize()
    if len(sys.argv) == 2:
        measure(work)
    else:
        with torch.profiler.profile() as profiler:
            measure(work)
        profiler.export_chrome_trace(sys.argv[2])
