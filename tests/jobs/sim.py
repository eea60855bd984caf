"""Imported by test jobs: the simulated GPU, and ops without PyTorch."""

import contextlib
import ctypes
import itertools
import os
import sys
from ctypes import c_char_p, c_int64, c_uint8, c_uint32, c_uint64, c_void_p

gpu = ctypes.CDLL(os.environ.get("KINESTREAM_LIBCUPTI"))  # the CUDA build has it preloaded
collector = ctypes.CDLL(os.environ.get("KINESTREAM_COLLECTOR"))
gpu.standin_get.restype = gpu.standin_rival_stop.restype = c_int64
for _name in ("launch", "driver_launch", "graph_launch", "memcpy", "memset", "event_record"):
    getattr(gpu, f"standin_{_name}").restype = c_uint32
gpu.standin_end_capture.restype = c_void_p
init, wait = gpu.standin_init, gpu.standin_wait
_keys = itertools.count(1)


class _Span(ctypes.Structure):
    _fields_ = (
        *(("key", c_void_p), ("name", c_char_p), ("json", c_char_p), ("sequence", c_int64)),
        *(("origin", c_uint32), ("kind", c_uint8), ("flags", c_uint8)),
    )


def _bytes(name):
    return name if isinstance(name, bytes) else name.encode()


def set_knobs(**knobs):
    for name, value in knobs.items():
        gpu.standin_set(name.encode(), c_int64(value))


def knob(name):
    return gpu.standin_get(name.encode())


def set_kernel_time(name_part, ns):
    """From now on, for the kernels that have this in their mangled name."""
    gpu.standin_set_kernel_ns(_bytes(name_part), c_int64(ns))


def launch(name, stream=7, ns=1000):
    return gpu.standin_launch(_bytes(name), stream, c_int64(ns))


def graph_launch(name, nodes, stream=7):
    return gpu.standin_graph_launch(_bytes(name), nodes, stream)


class Graph:
    """What is launched on stream 7 in its block is captured."""

    def __enter__(self):
        gpu.standin_begin_capture(7)
        return self

    def __exit__(self, *_):
        self.executable = c_void_p(gpu.standin_end_capture(7))

    def replay(self, stream=7):
        gpu.standin_replay(self.executable, stream)


def memcpy(size, stream=7, ns=1000, peer=-1):
    return gpu.standin_memcpy(c_uint64(size), stream, c_int64(ns), peer)


def memset(size, stream=7, ns=1000):
    return gpu.standin_memset(c_uint64(size), stream, c_int64(ns))


def begin(name, kind=1, json=None, flags=0):
    key = next(_keys)
    collector.ks_begin(ctypes.byref(_Span(key, _bytes(name), json, -1, 0, kind, flags)))
    return key


def end(key):
    collector.ks_end(c_void_p(key))


@contextlib.contextmanager
def op(name, kind=1):
    key = begin(name, kind)
    try:
        yield
    finally:
        end(key)


def is_observing():
    """Whether an op that begins now is recorded. It is named "probe"."""
    key = next(_keys)
    is_recorded = collector.ks_begin(ctypes.byref(_Span(key, b"probe", None, -1, 0, 1, 0)))
    end(key)
    return bool(is_recorded)


def annotation(name):
    return op(name, kind=2)


def flush():
    """Wait until the GPU is idle and all that it did has been sent."""
    wait()
    collector.ks_flush()


def checkpoint(word="ready"):
    """Tell the test that we are here, and wait for its word to go on."""
    print(word, flush=True)
    return sys.stdin.readline()
