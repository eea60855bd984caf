"""Makes one record of every kind, then prints what cupti-python reads in the raw buffers."""

import ctypes
import json
import os

import sim
from cupti import cupti

VIEWS = {
    10: "Kernel9",
    1: "Memcpy6",
    22: "MemcpyPtoP4",
    2: "Memset4",
    4: "API",
    5: "API",
    39: "ExternalCorrelation",
    38: "Synchronization2",
    36: "CudaEvent2",
    17: "Overhead3",
}

sim.set_knobs(keep=1, device=1)
with sim.op("op"):
    sim.launch("plain_kernel", 11, 1234)
    sim.gpu.standin_driver_launch(b"triton_kernel", 12, ctypes.c_int64(55))
    sim.graph_launch("node_kernel", 1, 13)
    sim.memcpy(1 << 33, 14, 2000)
    sim.memcpy(777, 15, 3000, peer=3)
    sim.memset(888, 16, 4000)
    sim.gpu.standin_event_record(5, 17)
    sim.gpu.standin_sync(2, 5, 18)
    sim.gpu.standin_overhead()
sim.flush()

real, kept = ctypes.CDLL(os.environ["STANDIN_REAL_LIBCUPTI"]), ctypes.c_void_p()
size, at, records = sim.gpu.standin_kept(ctypes.byref(kept)), ctypes.c_void_p(), []
while not real.cuptiActivityGetNextRecord(kept, ctypes.c_size_t(size), ctypes.byref(at)):
    kind = ctypes.c_uint32.from_address(at.value).value
    name = "Kernel11" if kind == 10 and ".so.13" in real._name else VIEWS[kind]
    view = getattr(cupti, f"Activity{name}").from_ptr(at.value, readonly=True)
    skipped = ("_", "from_", "p_", "object_id", "overhead_data", "cache_config", "pad")
    fields = {field: getattr(view, field) for field in dir(view) if not field.startswith(skipped)}
    records.append({key: value for key, value in fields.items() if isinstance(value, int | str)})
print(json.dumps(records))
