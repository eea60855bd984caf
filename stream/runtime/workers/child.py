"""What a worker does: it holds the stages of some processes, and runs them when it is asked.

A request and then its reply lie in a slot, which is a file in memory. A socket carries only the
slot's number, so neither side waits for the other to read megabytes.
"""

import contextlib
import io
import pickle
import socket
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cloudpickle
import numpy as np

from ...model.batch import Shipment
from ...model.process import Process
from ..stages import Collecting, Outcome, Stages

READY = b"\xff"
_SMALL_BYTES = 1 << 14


class Guests(dict[int, Stages]):
    """By the key of their process. Each has a copy of that process."""

    def adopt(self, process: Process, packed: bytes) -> None:
        self[process.key] = unpack(packed, process)

    def give_up(self, key: int) -> bytes:
        return pack(self.pop(key))

    def feed(self, key: int, shipment: Shipment, collecting: Collecting) -> Outcome:
        stages = self.pop(key) if shipment.final else self[key]
        vars(stages.process).update(vars(shipment.process))
        return stages.feed(replace(shipment, process=stages.process), collecting)

    def tick(self, key: int, elapsed_ns: int) -> Outcome:
        return self[key].tick(elapsed_ns)


def pack(stages: Stages) -> bytes:
    """All but their process. `pickle` would refuse the closures of incidents that await stacks."""

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> str | None:
            return "process" if value is stages.process else None

    Pickler(packed := io.BytesIO()).dump(stages)
    return packed.getvalue()


def unpack(packed: bytes, process: Process) -> Stages:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, _: object) -> Process:
            return process

    stages: Stages = Unpickler(io.BytesIO(packed)).load()
    return stages


def write(slot: io.FileIO, message: object) -> None:
    """Large arrays follow the rest, so that they are copied only once."""
    arrays: list[memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if (data := buffer.raw()).nbytes > _SMALL_BYTES:
            arrays.append(data)
        return data.nbytes <= _SMALL_BYTES

    rest = pickle.dumps(message, protocol=5, buffer_callback=is_small)
    slot.seek(0)
    with open(slot.fileno(), "wb", closefd=False) as file:  # which writes all, or raises
        pickle.dump((rest, list(map(len, arrays))), file)
        file.writelines(arrays)


def read(slot: io.FileIO) -> Any:
    slot.seek(0)
    rest, sizes = pickle.load(slot)
    arrays = [np.empty(size, np.uint8) for size in sizes]
    for array in arrays:
        slot.readinto(array.data)
    return pickle.loads(rest, buffers=arrays)


def serve(agent: socket.socket, slots: Sequence[io.FileIO]) -> None:
    """Until the agent has gone."""
    guests = Guests()
    with contextlib.suppress(ConnectionError):
        agent.sendall(READY)
        while number := agent.recv(1):
            began_ns = time.perf_counter_ns()
            method, *arguments = read(slots[number[0]])
            result = method(guests, *arguments)
            busy_ns = time.perf_counter_ns() - began_ns
            write(slots[number[0]], (result, busy_ns, time.process_time()))
            agent.sendall(number)
