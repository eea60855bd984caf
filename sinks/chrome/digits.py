"""Prints columns of numbers into a template, several times faster than `%` can.

Every row gets the same width: JSON allows spaces before a number, and gzip removes their cost.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ...stream.rows import Array


class Thousandths(NamedTuple):
    """Integers to print divided by 1,000. A float would lose nanoseconds."""

    values: Array


def _words(texts: Iterable[bytes]) -> Array:
    return np.frombuffer(b"".join(texts), np.uint32)


# Four digits with zeros in front, for the inside of a number; then with spaces, for its start.
_LAST = _words(form % number for form in (b"%04d", b"%4d") for number in range(10000))
_EARLIER = _LAST.copy()
_EARLIER[10000] = _words([b"    "])[0]
_FRACTIONS = _words(b".%03d" % number for number in range(1000))


def _digits(values: Array) -> list[Array]:
    words, table = [], _LAST
    for _ in range((len(str(values.max())) + 3) // 4):
        rest = values // 10000
        words.append(table.take(values - rest * 10000 + (rest == 0) * 10000))
        values, table = rest, _EARLIER
    return words[::-1]


def print_rows(size: int, *template: bytes | Array | Thousandths) -> Array:
    """One fixed-width string per row. Numbers must not be negative, and text must end outside a
    JSON string, since it is padded with spaces."""
    literal, numbers = b"", {}
    for part in template:
        if isinstance(part, bytes):
            literal += part + b" " * (-len(part) % 4)
            continue
        if isinstance(part, Thousandths):
            whole = part.values // 1000
            words = [*_digits(whole), _FRACTIONS.take(part.values - whole * 1000)]
        else:
            words = _digits(part)
        for word in words:
            numbers[len(literal) // 4] = word
            literal += b"    "
    matrix = np.empty((size, len(literal) // 4), np.uint32)
    matrix[:] = _words([literal])
    for at, word in numbers.items():
        matrix[:, at] = word
    return matrix.view(f"S{len(literal)}").ravel()
