"""Takes apart a file that holds several processes, each with ids of its own."""

import re
from typing import Any

from ...stream.model.process import PIDS_APART
from .decoding import Event
from .values import member
from .whole_numbers import whole

MAX_PROCESSES = 4096
_LOOKED_AT = 64  # events of each batch, since a merger tags every one
# As in "[TP00-DP01] 4711", "rank3_4711" and "Rank 3: GPU 0".
_TAGGED = re.compile(r"(\[[^\]\d]{0,16}\d[^\]]{0,64}\]|rank[ _]?\d{1,9}(?!\d))[ _:/-]*(.*)", re.I)
Key = int | str  # a place in the header's `kinestream_parts`, or a tag; 0 for the rest


def by_process(events: list[Any], header: dict[str, Any]) -> dict[Key, list[Any]]:
    """Each event's pid is made its process's own again."""
    parts = member(header, "kinestream_parts", list)  # a download from the page has them
    if not parts and not any(_tag_in(_pid_of(event)) for event in events[:_LOOKED_AT]):
        return {0: events}
    found: dict[Key, list[Any]] = {}
    for event in events:
        key: Key = 0
        pid = _pid_of(event)
        if tagged := None if parts else _tag_in(pid):
            key, pid = tagged.groups()
        elif parts and type(pid := whole(pid)) is int:
            if 0 < (number := (pid + PIDS_APART // 4) // PIDS_APART) < min(len(parts), 128):
                key, pid = number, pid - number * PIDS_APART
        if key and isinstance(event, Event):
            event.pid = pid
        elif key:
            event["pid"] = pid
        found.setdefault(key, []).append(event)
    return found


def _pid_of(event: Any) -> Any:
    return event.get("pid") if type(event) is dict else getattr(event, "pid", None)


def _tag_in(pid: Any) -> re.Match[str] | None:
    return _TAGGED.match(pid) if type(pid) is str else None


def headers_of(keys: list[Key], header: dict[str, Any]) -> dict[Key, dict[str, Any]]:
    """What the file would have said of each process alone."""
    numbers = {key: [*map(int, re.findall(r"\d+", key))] for key in keys if isinstance(key, str)}
    tags = sorted(numbers, key=numbers.__getitem__)
    ranks = [numbers[tag][0] for tag in tags]
    if len(set(ranks)) < len(ranks):  # several kinds of parallelism, each with its own ranks
        ranks = [*range(len(tags))]
    found: dict[Key, dict[str, Any]] = {0: header}
    for tag, rank in zip(tags, ranks, strict=True):
        found[tag] = header | {"distributedInfo": {"rank": rank, "world_size": max(ranks) + 1}}
    for number in (key for key in keys if isinstance(key, int) and key):
        identity = header["kinestream_parts"][number]
        found[number] = header | {"kinestream_counts": {}}
        found[number] |= identity if type(identity) is dict else {}
    return found
