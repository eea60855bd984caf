"""Two simulated ranks that give every metric a value: one is a straggler, and one step is slow.

They wait for a line of input before they start, and for the end of it before they exit.
"""

import ctypes
import json
import os
import subprocess
import sys
import time

if "RANK" not in os.environ:
    sys.stdin.readline()
    ranks = [os.environ | {"RANK": rank, "WORLD_SIZE": "2"} for rank in "01"]
    started = [subprocess.Popen([sys.executable, __file__], env=env) for env in ranks]
    sys.exit(sum(rank.wait() for rank in started))

import kinestream
import sim

ctypes.CDLL("libcuda.so.1").cuInit(0)
for number in range(16):
    with kinestream.span("forward", step=number):
        time.sleep(0.6 if number == 12 else 0.02)
        with sim.op("aten::mm"):
            sim.launch("gemm")
            sim.memcpy(4096)
        fields = {"Process Group Name": "0", "Seq": number, "Group size": 2, "In msg nelems": 8}
        key = sim.begin("record_param_comms", json=json.dumps(fields).encode(), flags=8)
        sim.launch("ncclDevKernel_AllReduce", ns=1000 if os.environ["RANK"] == "1" else 50 * 10**6)
        sim.end(key)
        sim.wait()
    kinestream.step()
sys.stdin.read()
