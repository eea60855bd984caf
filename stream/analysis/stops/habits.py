"""Notices when a rank departs from its own habits, which decides a tie between ranks."""

import bisect
from collections import deque

from ...model.calls import IssuedCall

_REMEMBERED, _MOST_SORTS, _MOST_SIZES = 1 << 14, 1 << 12, 1 << 12
_SETTLED_FACTOR = 4  # it has kept to its order this many times as long as since it left it
_SETTLED_CALLS = 8  # of one sort with no new size, for the next new one to be odd
_RECENT_CALLS = 256


class Habits:
    def __init__(self) -> None:
        self._letters: dict[tuple[str, str], str] = {}  # one for each sort of call
        self._order: deque[str] = deque(maxlen=_REMEMBERED)
        self._sizes: set[tuple[str, int]] = set()
        self._settled: dict[str, int] = {}
        self._odd: IssuedCall | None = None
        self._calls_since_odd = 0

    def add(self, call: IssuedCall) -> None:
        sort = call.channel, call.name
        if sort not in self._letters and len(self._letters) >= _MOST_SORTS:
            return
        letter = self._letters.setdefault(sort, chr(len(self._letters)))
        self._order.append(letter)
        self._calls_since_odd += 1
        if (letter, call.bytes) in self._sizes:
            self._settled[letter] += 1
            return
        if self._settled.get(letter, 0) >= _SETTLED_CALLS:
            self._odd, self._calls_since_odd = call, 0
        self._settled[letter] = 0
        if len(self._sizes) < _MOST_SIZES:
            self._sizes.add((letter, call.bytes))

    def copy(self) -> "Habits":
        copied = Habits()
        copied._letters, copied._order = self._letters.copy(), self._order.copy()
        copied._sizes, copied._settled = self._sizes.copy(), self._settled.copy()
        copied._odd, copied._calls_since_odd = self._odd, self._calls_since_odd
        return copied

    @property
    def odd_size(self) -> IssuedCall | None:
        return self._odd if self._calls_since_odd < _RECENT_CALLS else None

    @property
    def has_left_its_order(self) -> bool:
        order = "".join(self._order)
        since = _repeated_length(order) + 1
        return _repeated_length(order[:-since]) > _SETTLED_FACTOR * since


def _repeated_length(text: str) -> int:
    """Of the longest end of the text that also comes earlier in it."""
    before = text[:-1]
    lengths = range(1, len(text))
    return bisect.bisect_left(lengths, True, key=lambda length: text[-length:] not in before)
