"""The collector's frames, as native/wire.h lays them out. Bytes in, frames out."""

import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ...stream.columns.table import Array
from ...stream.config.settings import Collection
from ...stream.model.errors import KinestreamError
from ...stream.model.rows import LATEST_NS
from ...stream.model.sampling import Plan

MAGIC = b"KSTM"
VERSION = 1
MAX_FRAME_BYTES = 4 << 20
MAX_TEXTS = 16384
TEXT_IDS = 65536

FRAME = struct.Struct("<4sHHI")
SETTINGS = struct.Struct("<3I")
ORDERS = struct.Struct("<5I116s")
STACK_ORDERS, STACKS = struct.Struct("<2I"), struct.Struct("<2q")
SHIPMENT = struct.Struct("<qq5Q6I")
TEXT_HEAD = struct.Struct("<III")
RECORD = np.dtype(
    [
        ("start_ns", "<i8"),
        ("end_ns", "<i8"),
        ("id", "<i8"),
        ("value", "<i8"),
        ("name", "<u4"),
        ("detail", "<u4"),
        ("tid", "<u4"),
        ("origin", "<u4"),
        ("device", "<i2"),
        ("kind", "u1"),
        ("flags", "u1"),
        ("link", "<u4"),
    ]
)

EXTERNAL, CUDA_EVENT, THREAD_NAME, STRETCH, TIMING = range(32, 37)  # kinds of the wire alone
TURN = 15  # which becomes an activity of the kind OTHER
NOTHING = 255  # the kind of a record that is to be skipped
# Record flags
OPEN, DETACHED, FORCED, COLLECTIVE, MID_STEP, IN_GRAPH, LIBRARY = 1, 2, 4, 8, 16, 32, 64
SUSPENDED = 16  # of an annotation
COMPLETE, GOODBYE, GPU_ON, CROWDED = 1, 2, 4, 8  # shipment flags
TAKE_STACKS, TAKE_WITHOUT_GIL = 1, 2  # stack orders
ALWAYS = 1_000_000  # chances are in millionths
DROPS = (
    ("collector", "backlog_full"),
    ("cupti", "no_buffer_space"),
    ("collector", "agent_gone"),
    ("collector", "too_many_open_spans"),
    ("cupti", "unreadable_buffer"),
)


class FrameType(IntEnum):
    FACTS = 1
    SHIPMENT = 2
    SETTINGS = 3
    ORDERS = 4
    STACK_ORDERS = 5
    STACKS = 6


class ProtocolError(KinestreamError):
    """The peer is not a collector that this agent can understand."""


@dataclass(frozen=True)
class RawShipment:
    watermark_ns: int
    oldest_buffer_ns: int
    dropped: tuple[int, ...]
    buffers_done: int
    serial: int
    flags: int
    records: Array
    texts: list[tuple[int, int, bytes]]  # id, type, content


@dataclass(frozen=True)
class RawStacks:
    time_ns: int
    held_ns: int  # the GIL, for taking them
    text: bytes


def frame(frame_type: FrameType, payload: bytes) -> bytes:
    return FRAME.pack(MAGIC, VERSION, frame_type, len(payload)) + payload


def settings_frame(collection: Collection, serial: int) -> bytes:
    return frame(FrameType.SETTINGS, SETTINGS.pack(collection.mask, collection.backlog_mb, serial))


def orders_frame(delivered_s: int, is_last: bool, plan: Plan) -> bytes:
    flags = plan.by_step | plan.observes_slow << 1 | plan.is_capturing << 2
    overdue_ms = min(math.ceil(plan.overdue_ns / 1e6), (1 << 32) - 1)
    planned = round(plan.probability * ALWAYS), flags, overdue_ms, plan.step_end.encode()
    return frame(FrameType.ORDERS, ORDERS.pack(delivered_s, is_last, *planned))


def stack_orders_frame(flags: int = 0, reader: int = 0) -> bytes:
    return frame(FrameType.STACK_ORDERS, STACK_ORDERS.pack(flags, reader))


class FrameReader:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes | bytearray) -> Iterator[dict[str, str] | RawShipment | RawStacks]:
        """Yield the facts, shipment or stacks of each frame that is now whole."""
        self._buffer += data
        while self._buffer:
            if not MAGIC.startswith(self._buffer[:4]):
                raise ProtocolError("it does not speak the collector's protocol")
            if len(self._buffer) < FRAME.size:
                return
            _, version, frame_type, size = FRAME.unpack_from(self._buffer)
            if version != VERSION:
                raise ProtocolError(f"it speaks protocol version {version} and we speak {VERSION}")
            if size > MAX_FRAME_BYTES:
                raise ProtocolError(f"its frame of {size:,} bytes is over {MAX_FRAME_BYTES:,}")
            if frame_type not in _READERS:
                raise ProtocolError(f"its frame has the unknown type {frame_type}")
            if len(self._buffer) < FRAME.size + size:
                return
            whole, self._buffer = memoryview(self._buffer), self._buffer[FRAME.size + size :]
            yield _READERS[frame_type](whole[FRAME.size : FRAME.size + size])

    def unfinished_records(self) -> int:
        """How many records the frame that was cut short said it held."""
        if len(self._buffer) < FRAME.size + SHIPMENT.size:
            return 0
        if FRAME.unpack_from(self._buffer)[2] != FrameType.SHIPMENT:
            return 0
        claimed: int = SHIPMENT.unpack_from(self._buffer, FRAME.size)[-3]
        return min(claimed, MAX_FRAME_BYTES // RECORD.itemsize)


def _facts(payload: memoryview) -> dict[str, str]:
    pairs = (pair.partition("=") for pair in str(payload, errors="replace").split("\0")[:64])
    return {key: value[:1024] for key, _, value in pairs if key}


def _shipment(payload: memoryview) -> RawShipment:
    if len(payload) < SHIPMENT.size:
        raise ProtocolError("its shipment is shorter than a shipment's header")
    watermark_ns, oldest_ns, *rest = SHIPMENT.unpack_from(payload)
    *dropped, buffers_done, serial, flags, record_count, text_count, text_bytes = rest
    heads_at = SHIPMENT.size + record_count * RECORD.itemsize
    at = heads_at + text_count * TEXT_HEAD.size
    if at + text_bytes != len(payload) or text_count > MAX_TEXTS:
        raise ProtocolError("the sizes in its shipment do not add up")
    texts = []
    for text_id, size, text_type in TEXT_HEAD.iter_unpack(payload[heads_at:at]):
        if not 0 < text_id < TEXT_IDS + MAX_TEXTS or at + size > len(payload):
            raise ProtocolError("its shipment holds a text that is out of range")
        texts.append((text_id, text_type, bytes(payload[at : at + size])))
        at += size
    # A copy by NumPy, which keeps large arrays off the heap, since they may be held for a second.
    data = np.frombuffer(payload, np.uint8, heads_at - SHIPMENT.size, SHIPMENT.size).copy()
    records = data.view(RECORD)
    return RawShipment(
        watermark_ns, oldest_ns, tuple(dropped), buffers_done, serial, flags, records, texts
    )


def _stacks(payload: memoryview) -> RawStacks:
    time_ns, held_ns = STACKS.unpack_from(payload) if len(payload) >= STACKS.size else (-1, -1)
    if not (0 <= time_ns < LATEST_NS and 0 <= held_ns < LATEST_NS):
        raise ProtocolError("its stacks have no valid time")
    return RawStacks(time_ns, held_ns, bytes(payload[STACKS.size :]))


_READERS: dict[int, Callable[[memoryview], dict[str, str] | RawShipment | RawStacks]] = {
    FrameType.FACTS: _facts,
    FrameType.SHIPMENT: _shipment,
    FrameType.STACKS: _stacks,
}
