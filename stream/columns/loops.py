"""The loops that are in C, each because a profile showed that NumPy cannot do it.

With them, the agent takes about two thirds of the time that it does with NumPy alone.
"""

import ctypes
from collections.abc import Iterator, Sequence
from ctypes import c_int64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
LIBRARY_PATH = str(Path(__file__).with_name("libloops.abi3.so"))
_WITH_GIL, _WITHOUT_GIL = ctypes.PyDLL(LIBRARY_PATH), ctypes.CDLL(LIBRARY_PATH)
# A loop over fewer takes microseconds, and winning back the GIL can take milliseconds.
_FEW_BYTES = 1 << 16
_SLACK = bytes(32)
_LONGEST_NUMBER = 22
_JOINED_ROWS = 1024
_LITERAL, _TEXT, _WHOLE, _THOUSANDTHS, _UNCOMMA = range(5)


def _call(name: str, *args: Array | int) -> int:
    is_short = all(isinstance(arg, int) or arg.nbytes <= _FEW_BYTES for arg in args)
    function = getattr(_WITH_GIL if is_short else _WITHOUT_GIL, name)
    function.restype = c_int64
    given = (c_int64(arg) if isinstance(arg, int) else c_void_p(arg.ctypes.data) for arg in args)
    return int(function(*given))


def _whole(values: Array) -> Array:
    return np.ascontiguousarray(values, np.int64)


def group_rows(keys: Array) -> tuple[NDArray[np.intp], NDArray[np.uint32]]:
    """The first row with each distinct key, in order, and for each row the number of its key.

    NumPy can only do this by sorting.
    """
    firsts, index = np.empty(len(keys), np.intp), np.empty(len(keys), np.uint32)
    if (count := _call("group_rows", _whole(keys), len(keys), firsts, index)) < 0:
        raise MemoryError
    return firsts[:count], index


def group_objects(objects: Array) -> tuple[NDArray[np.intp], NDArray[np.uint32]]:
    """Equal texts are nearly always one object, so their addresses can stand for them."""
    return group_rows(np.frombuffer(objects.tobytes(), np.int64))


def innermost_of_ordered(starts: Array, ends: Array, times: Array) -> Array:
    """For each time, the last of these intervals that holds it, or -1.

    It walks up a tree, which in NumPy takes a pass over all rows for each level.
    """
    assert len(starts) == len(ends)
    scratch, found = np.empty(len(starts), np.int64), np.empty(len(times), np.int64)
    intervals = _whole(starts), _whole(ends), len(starts), scratch
    _call("innermost", *intervals, _whole(times), len(times), found)
    return found


def first_fit(starts: Array, ends: Array, allowed: Array) -> Array:
    """Which allowed, ordered intervals cross none that fits before them. It needs a stack."""
    assert len(starts) == len(ends) == len(allowed)
    fits, scratch = allowed.astype(np.bool_), np.empty(len(starts), np.int64)
    _call("first_fit", _whole(starts), _whole(ends), len(starts), scratch, fits)
    return fits


class Graph:
    """Directed edges between numbered nodes."""

    def __init__(self, nodes: int, sources: Array, targets: Array) -> None:
        assert len(sources) == len(targets)
        self._nodes, self._order = nodes, sources.argsort(kind="stable")
        self._firsts = np.append(0, np.bincount(sources, minlength=nodes).cumsum())
        self._targets = _whole(targets.take(self._order))
        self._incoming = np.bincount(targets, minlength=nodes)
        assert len(self._firsts) - 1 == len(self._incoming) == nodes

    def longest_paths(self, lengths: Array) -> tuple[Array, Array] | None:
        """For each node, the longest path to it and that path's last edge or -1. None with a cycle.

        Each node needs those before it, which NumPy could only do one at a time.
        """
        ready, times = np.empty(self._nodes, np.int64), np.zeros(self._nodes, np.int64)
        edges, last = (self._firsts, self._targets), np.full(self._nodes, -1)
        given = _whole(lengths.take(self._order)), self._incoming.copy(), ready, times, last
        if _call("longest_paths", self._nodes, *edges, *given) < self._nodes:
            return None
        return times, np.append(self._order, -1).take(last)


def mask_numbers(objects: Sequence[Any], keys: Sequence[str]) -> tuple[list[bytes], Array]:
    """JSON texts with 1 for each positive integer under these keys, and each key's values or -1.

    Texts that differ only in those become equal, at a tenth of the cost of decoding them.
    """
    text, quoted = b"\0".join([*objects, b""]), b"".join(b'"%b"\0' % key.encode() for key in keys)
    numbers, masked = np.full((len(keys), len(objects)), -1), np.empty(len(text), np.uint8)
    given = np.frombuffer(text, np.uint8), len(objects), np.frombuffer(quoted, np.uint8), len(keys)
    size = _call("mask_numbers", *given, numbers, masked)
    return masked[:size].tobytes().split(b"\0")[:-1], numbers


class Texts(NamedTuple):
    choices: Sequence[bytes]
    chosen: Array


class Numbers(NamedTuple):
    """A negative one is left out, with what goes before and after it."""

    before: bytes
    values: Array
    after: bytes = b""  # one character at most
    in_thousandths: bool = False  # a float would lose nanoseconds


class Closing(NamedTuple):
    """Text that takes the place of a comma just before it."""

    text: bytes


Piece = bytes | Texts | Numbers | Closing


def join_pieces(rows: int, pieces: Sequence[Piece]) -> Iterator[memoryview]:
    """The bytes of each row's pieces, one row after another, in parts that fit the cache.

    NumPy has no strings of uneven length, and `bytes.join` needs an object for every piece.
    """
    held: list[Array] = []
    firsts = np.arange(0, rows, _JOINED_ROWS)
    fields, fixed, room = [], 0, np.full(len(firsts), len(_SLACK))

    def address(values: Array) -> int:
        held.append(values)
        return values.ctypes.data

    for piece in pieces:
        numbers = index = after = 0
        if isinstance(piece, Texts):
            sizes = np.fromiter(map(len, (b"", *piece.choices)), np.int64)
            chosen = np.ascontiguousarray(piece.chosen, np.uint32)
            assert len(chosen) == rows
            room += np.add.reduceat(sizes[1:].take(chosen), firsts)  # which checks the index too
            sort, text = _TEXT, b"".join(piece.choices)
            numbers, index = address(sizes.cumsum()), address(chosen)
        elif isinstance(piece, Numbers):
            assert len(piece.values) == rows
            sort, text = _THOUSANDTHS if piece.in_thousandths else _WHOLE, piece.before
            numbers, after = address(_whole(piece.values)), ord(piece.after or b"\0")
            fixed += len(text) + _LONGEST_NUMBER
        else:
            sort, text = (_LITERAL, piece) if isinstance(piece, bytes) else (_UNCOMMA, piece.text)
            fixed += len(text)
        padded = address(np.frombuffer(text + _SLACK, np.uint8))
        fields.append((sort, padded, len(text), numbers, index, after))
    table = np.array(fields, np.int64)
    for first, size in zip(firsts.tolist(), room.tolist(), strict=True):
        last = min(first + _JOINED_ROWS, rows)
        joined = np.empty(size + fixed * (last - first), np.uint8)
        yield joined[: _call("join_pieces", table, len(table), first, last, joined)].data
