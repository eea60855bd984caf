"""Whether the kernel's OOM killer has just struck near a process."""

import math
import time
from collections.abc import Callable
from typing import Literal

from .cgroups import folders_of
from .files import number_after, read

Scope = Literal["cgroup", "host"]
_POLL_SECONDS = 1.0
_RECENT_SECONDS = 10.0  # a large process takes seconds to give its memory back, and only then ends


class OomWatch:
    """Make it while the process lives, and call `poll` often, so that an old kill does not count.

    The kernel counts kills and names no victim, so this is evidence only of one that got SIGKILL.
    """

    def __init__(self, pid: int, root: str = "", now: Callable[[], float] = time.monotonic) -> None:
        files = (
            f"{folder}/{name}"
            for folder in folders_of(root, pid, "memory")
            for name in ("memory.events", "memory.oom_control")
        )
        own = next((path for path in files if _kills_in(path) is not None), "")
        self._paths: dict[Scope, str] = {"cgroup": own, "host": f"{root}/proc/vmstat"}
        self._kills: dict[Scope, int | None] = {}
        self._struck_at: dict[Scope, float] = {}
        self._now, self._read_at = now, -math.inf
        self._read()

    def poll(self) -> None:
        if self._now() >= self._read_at + _POLL_SECONDS:
            self._read()

    def struck(self) -> Scope | None:
        """The host's count answers only if the cgroup has none, or is gone with the process."""
        self._read()
        scope: Scope = "host" if self._kills["cgroup"] is None else "cgroup"
        is_recent = self._now() - self._struck_at.get(scope, -math.inf) <= _RECENT_SECONDS
        return scope if is_recent else None

    def _read(self) -> None:
        self._read_at = self._now()
        for scope, path in self._paths.items():
            before, kills = self._kills.get(scope), _kills_in(path)
            if before is not None and kills is not None and kills > before:
                self._struck_at[scope] = self._read_at
            self._kills[scope] = kills


def _kills_in(path: str) -> int | None:
    return number_after(b"oom_kill", read(path))
