"""What every rank is doing, grouped where that is alike, and which of them the others wait for."""

import contextlib
from collections.abc import Collection, Iterable
from typing import Any

from ...model.digest import Digest
from ...model.frames import Frame, frames_of, line_of
from ...model.incident import Incident
from ...model.process import Process
from ...model.rows import NO_TIME
from ...model.stacks import ThreadStack

MAX_GROUPS, _FRAMES_SHOWN, _RANKS_LISTED = 8, 48, 256
_SILENT_NS = 30 * 10**9
_WAITING = ("collective", "gpu")  # causes of a hang that another rank can be to blame for


def describe_stack(thread: ThreadStack) -> dict[str, Any]:
    """The frames are the innermost, with the outermost of them first."""
    return {
        "thread": thread.name,
        "line": line_of(thread.stack).as_data(),
        "frames": [frame.as_data() for frame in frames_of(thread.stack)[-_FRAMES_SHOWN:]],
        "since_ns": thread.since_ns,
        "seen_ns": thread.seen_ns,
    }


class RankStacks:
    """Of the living processes. It needs only digests, so a hub has the same."""

    def __init__(self) -> None:
        self.stacks: dict[Process, list[ThreadStack]] = {}
        self.hangs: dict[Process, Incident] = {}
        self._moved_ns: dict[Process, int] = {}
        self._now_ns = 0  # on the clock that is furthest ahead

    def add(self, process: Process, digest: Digest) -> None:
        if digest.stacks:
            self.stacks[process] = digest.stacks
        self.hangs.pop(process, None)
        if digest.hang:
            self.hangs[process] = digest.hang
        self._moved_ns.pop(process, None)
        self._now_ns = max(self._now_ns, digest.end_ns)
        if digest.is_moving:
            self._moved_ns[process] = self._now_ns

    def is_moving(self, process: Process) -> bool:
        """Not if that was the last that a hub has heard of its host."""
        return self._moved_ns.get(process, NO_TIME) > self._now_ns - _SILENT_NS

    def forget(self, process: Process) -> None:
        self.stacks.pop(process, None)
        self._moved_ns.pop(process, None)
        self.hangs.pop(process, None)

    def _alike(self, ranks: Iterable[Process]) -> list[list[Process]]:
        alike: dict[str, list[Process]] = {}
        for process in sorted(ranks, key=lambda process: (process.rank, process.key)):
            if process in self.stacks:
                alike.setdefault(self.stacks[process][0].stack, []).append(process)
        return sorted(alike.values(), key=len)

    def stuck(self, ranks: Collection[Process]) -> list[Process]:
        """Those that the others seem to wait for."""
        if not (hung := [process for process in ranks if process in self.hangs]):
            return []
        alike = self._alike(ranks)
        waiting = {
            process for process in hung if self.hangs[process].details.get("cause") in _WAITING
        }
        if not waiting:
            return sorted(hung, key=lambda process: process.rank)
        others = [process for group in alike if waiting.isdisjoint(group) for process in group]
        is_odd = len(alike) > 1 and len(alike[0]) < len(alike[1])
        return [process for process in others if process in self.hangs] or (
            alike[0] if is_odd else []
        )

    def line(self, process: Process) -> Frame | None:
        hang = self.hangs.get(process)
        if hang and hang.details.get("cause") == "span" and (own := hang.details.get("line")):
            with contextlib.suppress(KeyError, TypeError):  # a hub is told anything
                return Frame(str(own["function"]), str(own["file"]), own["line"])
        return line_of(self.stacks[process][0].stack) if process in self.stacks else None

    def groups(
        self, ranks: Iterable[Process], stuck: Collection[Process], most: int, threads: int
    ) -> list[dict[str, Any]]:
        """The stuck ranks first, and then the smallest group. Each has its first rank's threads."""
        alike = sorted(self._alike(ranks), key=lambda group: group[0] not in stuck)
        return [
            {
                "ranks": [process.rank for process in group[:_RANKS_LISTED]],
                "count": len(group),
                "stuck": group[0] in stuck,
                "host": group[0].host,
                "pid": group[0].pid,
                "threads": list(map(describe_stack, self.stacks[group[0]][:threads])),
            }
            for group in alike[:most]
        ]
