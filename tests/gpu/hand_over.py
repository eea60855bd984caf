"""Does the same work under kinestream, under torch.profiler, and under a client that has taken
CUPTI back. Prints how many kernels each of the last two saw. Usage: [RECORDER FOLDER]"""

import ctypes
import json
import os
import sys

import torch

EAGER, IN_GRAPH = 100, 10
value, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    for _ in range(IN_GRAPH):
        value.add_(1)


def work():
    for _ in range(EAGER):
        value.add_(1)
    graph.replay()
    torch.cuda.synchronize()


work()
with torch.profiler.profile() as profiler, torch.profiler.record_function("window"):
    work()
events = profiler.events()
window = next(
    one.time_range for one in events if one.name == "window" and not one.device_type.value
)
kernels = [one for one in events if "elementwise_kernel" in one.name]
counts = {
    "launched": EAGER + IN_GRAPH,
    "kernel": kernels[0].name if kernels else None,
    "kineto": len(kernels),
    # Kineto sets its clock after we have traced, which CUPTI's header warns against.
    "kineto_in_its_window": sum(window.start < one.time_range.end < window.end for one in kernels),
}
print(json.dumps(counts), flush=True)  # in case what follows crashes

if len(sys.argv) > 1:
    recorder = ctypes.CDLL(sys.argv[1])
    counts["finalize_error"] = recorder.recorder_finalize_cupti()
    counts["start_error"] = recorder.recorder_start(os.fsencode(sys.argv[2]))
    work()
    counts["stop_error"] = recorder.recorder_stop()
    counts["taken_back"], counts["taken_back_on_the_wall_clock"] = (
        ctypes.c_int.in_dll(recorder, name).value
        for name in ("recorded_kernels", "recorded_on_the_wall_clock")
    )
    print(json.dumps(counts), flush=True)
