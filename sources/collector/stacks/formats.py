"""Reads the stacks that py-spy and faulthandler write. No I/O."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

import msgspec

from ....stream.columns.memo import Memo
from ....stream.model.frames import Frame, parsed_frame, stack_of

_LOGGED_START = re.compile(rb"\[([0-9T:-]{19})\.([0-9]{9})Z INFO +py_spy::config\]")
_THREAD_FRAME = re.compile(r"thread \((?:([0-9]{1,9})|\w+)\)(?:: (.*))?", re.DOTALL)
_DUMPED_THREAD = re.compile(r"(Current thread|Thread) 0x([0-9a-f]{1,16}) ")
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (?:([0-9]{1,9})|\S+) in (.*)')
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})")


class Thread(NamedTuple):
    ident: int  # as `threading.get_ident` gives it
    tid: int = 0  # 0 if it is not known
    name: str = ""


class SeenStack(NamedTuple):
    thread: Thread
    start_ns: int
    end_ns: int
    stack: str


class _Place(msgspec.Struct):
    filename: str
    line: int | None = None


class _Event(msgspec.Struct):
    ph: str
    name: str
    tid: int
    ts: int  # in microseconds
    args: _Place


_events = msgspec.json.Decoder(list[_Event])
_texts = Memo[tuple[str, str, int], str](lambda parts: Frame(*parts).text, limit=1 << 14)
_shared = Memo[str, str](str, limit=1 << 11)  # equal stacks become one object


def logged_start_ns(output: bytes) -> int | None:
    """py-spy's times count from just after it logs its configuration."""
    if found := _LOGGED_START.search(output):
        start = datetime.fromisoformat(f"{found[1].decode()}Z")
        return int(start.timestamp()) * 10**9 + int(found[2])
    return None


def read_recording(trace: bytes, start_ns: int) -> list[SeenStack]:
    """Of `py-spy record --format chrometrace --threads`. Raises ValueError if it is not one."""
    by_thread: dict[Thread, list[SeenStack]] = {}
    for seen in _stacks_in(trace, start_ns):
        own = by_thread.setdefault(seen.thread, [])
        # A generator that yields while it is being read seems to have no caller.
        if len(own) > 1 and _root(own[-2]) == _root(seen) != _root(own[-1]):
            own[-2:] = [own[-2]._replace(end_ns=own[-1].end_ns)]
        own.append(seen)
    return [seen for own in by_thread.values() for seen in own]


def _root(seen: SeenStack) -> tuple[str, str]:
    return parsed_frame[seen.stack.partition("\n")[0]][:2]


def _stacks_in(trace: bytes, start_ns: int) -> Iterator[SeenStack]:
    """At each sample, py-spy ends the frames that have gone and begins the new ones."""
    frames: dict[int, list[str]] = {}
    threads: dict[int, Thread] = {}
    since_us: dict[int, int] = {}
    for event in _events.decode(trace):
        ident, own = event.tid, frames.setdefault(event.tid, [])
        if len(own) > 1 and event.ts > since_us[ident]:
            period = start_ns + 1000 * since_us[ident], start_ns + 1000 * event.ts
            yield SeenStack(threads[ident], *period, _shared[stack_of(own[1:])])
        since_us[ident] = event.ts
        if event.ph == "E":
            del own[-1:]
        elif event.ph == "B":
            if not own:
                named = _THREAD_FRAME.fullmatch(event.name)
                tid, name = named.groups("") if named else ("", "")
                threads[ident] = Thread(ident, int(tid or 0), name[:256])
            own.append(_texts[event.name, event.args.filename, max(event.args.line or 0, 0)])


def read_dump(text: bytes) -> Iterator[tuple[Thread, str]]:
    """Of faulthandler, which has the innermost frame first."""
    for part in text.decode(errors="replace").split("\n\n"):
        heading, *lines = part.split("\n")
        found = [_DUMPED_FRAME.fullmatch(line) for line in reversed(lines)]
        places = (match.groups("0") for match in found if match)
        frames = [_texts[_unescaped(name), _unescaped(file), int(at)] for file, at, name in places]
        if frames and (thread := _DUMPED_THREAD.match(heading)):
            yield Thread(int(thread[2], 16)), _shared[stack_of(frames)]


def _unescaped(text: str) -> str:
    """It escapes all but printable ASCII, and not the backslash, so no codec reads it."""
    return _ESCAPE.sub(lambda found: chr(int(found[1][1:], 16)), text)
