"""Saves CUPTI's raw buffers for three small workloads. Usage: RECORDER FOLDER WORKLOADS"""

import ctypes
import os
import runpy
import sys

import torch

recorder, workloads = ctypes.CDLL(sys.argv[1]), runpy.run_path(sys.argv[3])
torch.cuda.init()
assert (error := recorder.recorder_start(os.fsencode(sys.argv[2]))) == 0, error
for name in ("launch_bound", "graph", "copies"):
    work = workloads[name]()
    work()
    torch.cuda.current_stream().wait_event(torch.cuda.Stream().record_event())
    torch.cuda.synchronize()
assert (error := recorder.recorder_stop()) == 0, error
print(ctypes.c_int.in_dll(recorder, "recorded_kernels").value)
