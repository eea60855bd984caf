"""Plays what one real collector has sent, as any number of ranks and for as long as is wanted.

Making a load takes about as much CPU as the agent needs for it. Playing it takes a tenth of that.
"""

import contextlib
import os
import queue
import re
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...sources.collector import frames
from ...sources.collector.frames import FrameReader, FrameType, RawShipment
from ...sources.collector.injection import job_variables
from ...stream.columns.table import Array
from ...stream.config.settings import Collection
from ...stream.model.kinds import Kind
from .load import Made
from .programs import LOAD, started

_BACKLOG_RECORDS = 523_000  # what a collector's 36 MB hold
_STEP = re.compile(rb"(?<=^ProfilerStep#)\d+")


class Recorded(NamedTuple):
    facts: dict[str, str]
    shipments: list[RawShipment]
    made: Made


def record(function: str = "train", **arguments: float) -> Recorded:
    """What the collector of a LOAD sends while it runs this function, once it has warmed up."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as reading:
        with socket.create_server(path := f"{folder}/socket", family=socket.AF_UNIX) as listener:
            with started(LOAD, job_variables(os.environ, path, Collection().mask, print)) as job:
                sent = reading.submit(_read_all, listener.accept()[0])
                job.ask(function, **arguments | {"seconds": 0})
                time.sleep(0.3)  # for the last of its buffers
                began_ns, made = time.time_ns(), Made(*job.ask(function, **arguments))
    facts = [frame for frame in sent.result() if isinstance(frame, dict)][-1]
    shipments = [frame for frame in sent.result() if isinstance(frame, RawShipment)]
    busy = [
        at for at, raw in enumerate(shipments) if _activities(raw) and raw.watermark_ns > began_ns
    ]
    last = next(
        at for at in range(busy[-1], len(shipments)) if shipments[at].flags & frames.COMPLETE
    )
    texts = [text for raw in shipments[: busy[0] + 1] for text in raw.texts]
    first = replace(shipments[busy[0]], texts=texts)
    return Recorded(facts, [first, *shipments[busy[0] + 1 : last + 1]], made)


def _read_all(connection: socket.socket) -> list[object]:
    with connection:
        reader = FrameReader()
        chunks = iter(lambda: connection.recv(1 << 20), b"")
        return [frame for chunk in chunks for frame in reader.feed(chunk)]


def _is_activity(records: Array) -> Array:
    return np.asarray((records["kind"] < frames.EXTERNAL) & (records["flags"] & frames.OPEN == 0))


def _activities(raw: RawShipment) -> int:
    return int(_is_activity(raw.records).sum())


def _shift(records: Array, by_ns: int, by_ids: int) -> Array:
    """What moves these records on when it is added to them, as plain integers."""
    shift, kinds = np.zeros(len(records), frames.RECORD), records["kind"]
    shift["start_ns"][kinds < frames.EXTERNAL] = shift["end_ns"][kinds < frames.EXTERNAL] = by_ns
    shift["id"][(kinds <= frames.EXTERNAL) & (records["id"] != 0)] = by_ids
    shift["value"][kinds == frames.EXTERNAL] = by_ids
    return shift.view(np.int64)


def _laps(recorded: Recorded, count: int) -> Iterator[RawShipment]:
    """From now on, with new times, ids and step numbers in each lap."""
    shipments = recorded.shipments
    every = np.concatenate([raw.records for raw in shipments])
    activities = every[_is_activity(every)]
    first_ns = int(activities["start_ns"].min())
    lap_ns = int(activities["end_ns"].max()) - first_ns + 1
    ids = 1 + int((activities["id"] & 0xFFFFFFFF).max())
    steps = sum(bool(_STEP.search(text[2])) for raw in shipments for text in raw.texts)
    shifts = [_shift(raw.records, lap_ns, ids) for raw in shipments]
    offset_ns = time.time_ns() - first_ns
    moved = [raw.records.view(np.int64) + _shift(raw.records, offset_ns, 0) for raw in shipments]
    for lap in range(count):
        for raw, records, shift in zip(shipments, moved, shifts, strict=True):
            texts = [
                (number, sort, _STEP.sub(b"%d" % (int(step[0]) + lap * steps), content))
                for number, sort, content in raw.texts * bool(lap)
                if (step := _STEP.search(content))
            ]
            yield replace(
                raw,
                watermark_ns=min(raw.watermark_ns, first_ns + lap_ns) + offset_ns,
                oldest_buffer_ns=raw.oldest_buffer_ns and raw.oldest_buffer_ns + offset_ns,
                records=records.view(frames.RECORD).copy(),
                texts=texts if lap else raw.texts,
            )
            records += shift
        offset_ns += lap_ns


class _Rank:
    """Like a collector, it has a bounded backlog, says when that fills, and counts its drops."""

    def __init__(self, path: str, facts: dict[str, str]) -> None:
        self.behind_s = 0.0  # when it sent its latest shipment
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)  # as a collector does
        self._socket.connect(path)
        greeting = "".join(f"{key}={value}\0" for key, value in facts.items()).encode()
        self._socket.sendall(frames.frame(FrameType.FACTS, greeting))
        self._backlog = queue.SimpleQueue[RawShipment | None]()
        self._offered = self._sent = self._dropped = 0  # records, records, activities
        self._unsent_texts: list[tuple[int, int, bytes]] = []
        self._thread = threading.Thread(target=self._keep_sending)
        self._thread.start()

    def offer(self, raw: RawShipment) -> None:
        if (waiting := self._offered - self._sent) > _BACKLOG_RECORDS:
            self._dropped += _activities(raw)
            self._unsent_texts += raw.texts
            return
        flags = raw.flags & ~frames.GOODBYE | frames.CROWDED * (2 * waiting > _BACKLOG_RECORDS)
        self._put(raw, flags)

    def _put(self, raw: RawShipment, flags: int) -> None:
        texts, dropped = [*self._unsent_texts, *raw.texts], (self._dropped, 0, 0, 0, 0)
        self._backlog.put(replace(raw, flags=flags, texts=texts, dropped=dropped))
        self._offered, self._dropped, self._unsent_texts = self._offered + len(raw.records), 0, []

    def finish(self, last: RawShipment) -> None:
        self._put(replace(last, records=last.records[:0], texts=[]), last.flags | frames.GOODBYE)
        self._backlog.put(None)

    def wait(self) -> None:
        self._thread.join()

    def _keep_sending(self) -> None:
        with self._socket:
            while raw := self._backlog.get():
                for part in _encoded(raw):
                    self._socket.sendall(part)
                self._sent += len(raw.records)
                self.behind_s = time.time() - raw.watermark_ns / 1e9
                with contextlib.suppress(BlockingIOError):
                    self._socket.recv(1 << 16, socket.MSG_DONTWAIT)


def _encoded(raw: RawShipment) -> tuple[bytes, memoryview, bytes]:
    heads = (frames.TEXT_HEAD.pack(number, len(text), sort) for number, sort, text in raw.texts)
    contents = b"".join(text for _, _, text in raw.texts)
    tail, sizes = b"".join([*heads, contents]), (len(raw.records), len(raw.texts), len(contents))
    marks = raw.watermark_ns, raw.oldest_buffer_ns, *raw.dropped, raw.buffers_done
    head = frames.SHIPMENT.pack(*marks, raw.serial, raw.flags, *sizes)
    size = len(head) + raw.records.nbytes + len(tail)
    frame = frames.FRAME.pack(frames.MAGIC, frames.VERSION, FrameType.SHIPMENT, size)
    return frame + head, raw.records.view(np.uint8).data, tail


class Fed(NamedTuple):
    activities: int
    kernels: int
    kernel_ns: int
    seconds: float
    behind_s: float  # of the slowest rank, at the end


def feed(path: str, recorded: Recorded, ranks: int, laps: int) -> Fed:
    """In real time, to the agent with this socket."""
    # With no Python in the facts, the agent samples no stacks: they would be the feeder's.
    facts = {key: value for key, value in recorded.facts.items() if not key.startswith("python")}
    facts |= {"started_ns": str(time.time_ns()), "WORLD_SIZE": str(ranks)}
    senders = [_Rank(path, facts | {"RANK": str(rank)}) for rank in range(ranks)]
    began = time.monotonic()
    for raw in _laps(recorded, laps):
        time.sleep(max(raw.watermark_ns / 1e9 - time.time(), 0))
        for sender in senders:
            sender.offer(raw)
    seconds = time.monotonic() - began
    for sender in senders:
        sender.finish(raw)
    for sender in senders:
        sender.wait()
    records, times = np.concatenate([raw.records for raw in recorded.shipments]), ranks * laps
    kernels = records[_is_activity(records) & (records["kind"] == Kind.KERNEL.value)]
    return Fed(
        times * int(_is_activity(records).sum()),
        times * len(kernels),
        times * int((kernels["end_ns"] - kernels["start_ns"]).sum()),
        seconds,
        max(sender.behind_s for sender in senders),
    )
