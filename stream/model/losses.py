"""The record of what was not delivered."""

import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Loss:
    """`count` activities from about this period were dropped at `stage`, for `reason`."""

    stage: str
    reason: str
    count: int
    start_ns: int
    end_ns: int


def merge_losses(losses: Iterable[Loss]) -> tuple[Loss, ...]:
    """One loss per stage and reason, covering all of its kind."""
    merged: dict[tuple[str, str], Loss] = {}
    for loss in losses:
        known = merged.get((loss.stage, loss.reason))
        merged[loss.stage, loss.reason] = (
            loss
            if known is None
            else replace(
                known,
                count=known.count + loss.count,
                start_ns=min(known.start_ns, loss.start_ns),
                end_ns=max(known.end_ns, loss.end_ns),
            )
        )
    return tuple(merged.values())


class Ledger:
    """A session's drop counts by stage and reason. Safe to use from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[tuple[str, str]] = Counter()

    def add(self, stage: str, reason: str, count: int) -> None:
        if count:
            with self._lock:
                self._counts[stage, reason] += count

    def counts(self) -> dict[tuple[str, str], int]:
        with self._lock:
            return dict(self._counts)

    def listed(self) -> list[dict[str, str | int]]:
        return [
            {"stage": stage, "reason": reason, "count": count}
            for (stage, reason), count in self.counts().items()
        ]


def dropped_text(dropped: list[dict[str, Any]]) -> str:
    reasons = (f"{one['count']:,} {one['stage']} {one['reason']}" for one in dropped)
    return f"dropped: {', '.join(reasons) or 'nothing'}"
