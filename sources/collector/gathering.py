"""Joins a busy collector's shipments, since much of the agent's work is per shipment. No I/O."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from . import frames
from .frames import RawShipment

BLOCK_SECONDS = 1.0
# For someone who watches, a process that is alone is never held back. Each further busy one adds
# to everyone's delay.
SECONDS_PER_PROCESS, LONGEST_SECONDS = 0.06, 0.4
_BUSY_RECORDS = 256
_MOST_RECORDS = 60_000  # larger blocks save little, and each takes more memory
_BUSY_SECONDS = 1.0
# Its multiples spread evenly, so that the ranks take turns and few blocks are held at once.
_GOLDEN_RATIO = 0.618
_USUAL_FLAGS = frames.COMPLETE | frames.GPU_ON


class Pace:
    """For how long a shipment may wait for the next, by how many collectors are busy."""

    def __init__(self, is_watched: Callable[[], bool]) -> None:
        self._is_watched = is_watched
        self.numbers = itertools.count()  # of the collectors
        self._busy_at: dict[int, float] = {}  # the least recent comes first

    def wait_s(self, collector: int, now_s: float) -> float:
        self._busy_at.pop(collector, None)
        self._busy_at[collector] = now_s
        while self._busy_at[oldest := next(iter(self._busy_at))] < now_s - _BUSY_SECONDS:
            del self._busy_at[oldest]
        if not self._is_watched():
            return BLOCK_SECONDS * (1 - (now_s / BLOCK_SECONDS - collector * _GOLDEN_RATIO) % 1)
        return min((len(self._busy_at) - 1) * SECONDS_PER_PROCESS, LONGEST_SECONDS)


class Gatherer:
    def __init__(self, pace: Pace) -> None:
        self.due_s = math.inf  # when `take` must be called
        self._pace, self._number, self._serial = pace, next(pace.numbers), 0
        self._held: list[RawShipment] = []

    def __len__(self) -> int:
        return len(self._held)

    def add(self, raw: RawShipment, now_s: float) -> list[RawShipment]:
        """Returns those that are ready."""
        is_usual = (
            raw.flags | frames.GPU_ON == _USUAL_FLAGS
            and raw.serial == self._serial  # or someone waits to hear of it
            and not any(raw.dropped)
            and all(text_id < frames.TEXT_IDS for text_id, _, _ in raw.texts)  # good for one frame
            and all(held.watermark_ns <= raw.watermark_ns for held in self._held)
        )
        self._serial = raw.serial
        if not is_usual:
            return [*self.take(), raw]
        is_full = sum(len(held.records) for held in (*self._held, raw)) > _MOST_RECORDS
        earlier = self.take() if is_full else []
        self._held.append(raw)
        wait_s = self._pace.wait_s(self._number, now_s) if len(raw.records) > _BUSY_RECORDS else 0
        self.due_s = min(self.due_s, now_s + wait_s)
        return [*earlier, *self.take()] if now_s >= self.due_s else earlier

    def take(self) -> list[RawShipment]:
        held, self._held, self.due_s = self._held, [], math.inf
        if len(held) < 2:
            return held
        # As bytes, which is several times faster than field by field.
        records = np.concatenate([raw.records.view(np.uint8) for raw in held]).view(frames.RECORD)
        # Each shipment lists all spans that are open, so only the last list holds.
        earlier = records[: len(records) - len(held[-1].records)]
        earlier["kind"][earlier["flags"] & frames.OPEN != 0] = frames.NOTHING
        texts = [text for raw in held for text in raw.texts]
        return [replace(held[-1], records=records, texts=texts)]
