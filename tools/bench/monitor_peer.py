"""Prints how many CUPTI records torch's own monitor decodes in a CPU second.

It reads them through the real libcupti 13.1, which the Makefile installs. That needs no driver.
"""

import ctypes
import gc
import importlib
import os
import struct
import sys
import tempfile
import time
from pathlib import Path

from .load import KERNEL_NAME

_LAUNCHES = 20_000
_KERNEL_BYTES = 224  # in CUPTI 13.1


def _launch(number: int, name_address: int) -> bytes:
    """The records of one launch of the simulated job."""
    now, kernel, records = time.time_ns(), bytearray(_KERNEL_BYTES), b""
    for correlation, cbid in ((2 * number + 1, 135), (2 * number + 2, 211)):
        records += struct.pack("<IIQII", 39, 4, number + 1, correlation, 0)
        records += struct.pack("<IIQQIIII", 5, cbid, now, now + 900, 1, 1, correlation, 0)
    struct.pack_into("<I12xQQ8x3I6i", kernel, 0, 10, now, now + 5000, 0, 1, 7, *[8] * 6)
    struct.pack_into("<I8xQ", kernel, 92, 2 * number + 2, name_address)
    return records + kernel


def main() -> None:
    nvidia = Path(sys.prefix, "nvidia")
    library = next(nvidia.glob("13.1.*/nvidia/*/lib/libcupti.so.*"))
    os.environ["TORCH_CUPTI_MONITOR_LIBCUPTI_PATH"] = str(library)
    sys.path.append(str(nvidia / "common"))  # for cupti-python
    torch = importlib.import_module("torch")
    module = importlib.import_module("torch.profiler._cupti_monitor")
    names = [ctypes.create_string_buffer(KERNEL_NAME % number) for number in range(400)]
    data = b"".join(_launch(n, ctypes.addressof(names[n % 400])) for n in range(_LAUNCHES))
    buffer = (ctypes.c_uint64 * (len(data) // 8)).from_buffer_copy(data)
    with tempfile.TemporaryDirectory() as folder:
        monitor = module.CuptiMonitor(folder)
        monitor._time_converter = torch._C._profiler._ApproximateClockToUnixTimeConverter()
        monitor._trace_window_prepared = monitor._trace_window_active = True
        monitor._process_completed_buffer(0, 0, ctypes.addressof(buffer), len(data) // 100)
        gc.disable()  # which is kind to it
        began_s = time.thread_time()
        monitor._process_completed_buffer(0, 0, ctypes.addressof(buffer), len(data))
        seconds = time.thread_time() - began_s
    if len(monitor._trace_window_events) < 3 * _LAUNCHES:
        sys.exit("torch's monitor did not decode the records")
    print(5 * _LAUNCHES / seconds)


if __name__ == "__main__":
    main()
