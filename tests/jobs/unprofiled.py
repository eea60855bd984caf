"""A job on the simulated GPU that knows nothing of kinestream. It works until its input ends.

Then it does the same work again, and fails unless the results are equal.
"""

import ctypes
import importlib.util
import os
import select
import sys

ctypes.CDLL("libcuda.so.1").cuInit(0)
gpu = ctypes.CDLL(os.environ["KINESTREAM_LIBCUPTI"])
gpu.standin_get.restype = ctypes.c_int64
if has_torch := importlib.util.find_spec("torch"):
    import torch

    torch.set_num_threads(1)


def results():
    weights = torch.linspace(-1, 1, 64).reshape(8, 8) if has_torch else 0.3
    while True:
        if has_torch:
            weights = (weights @ weights.T).sin()
            with torch.profiler.record_function("launching"):
                gpu.standin_launch(b"gemm", 7, ctypes.c_int64(1000))
        else:
            weights = 3.9 * weights * (1 - weights)
            gpu.standin_launch(b"gemm", 7, ctypes.c_int64(1000))
        yield weights.sum().item() if has_torch else weights


def await_input():
    return select.select([sys.stdin], [], [], 0.01)[0]


if __name__ == "__main__":
    seen = []
    print("ready", flush=True)
    for result in results():
        seen.append(result)
        if await_input():
            if not (question := sys.stdin.readline()):
                break
            print(eval(question), flush=True)
    assert all(one == again for one, again in zip(seen, results(), strict=False))
    print("the same")
