"""The durations of annotations, as a table that adds up and still gives percentiles.

A row is one name in one bucket. Its key is the name, a newline and the bucket's upper bound.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..columns.memo import Memo, factorize
from ..columns.table import Array
from .tally import COUNT, NS, OTHER, Tally, tally_indexed, with_longest

_MS = 10**6
# Those of the metric. They are bounds of the finer buckets too, so its counts are exact.
COARSE_NS = np.array([1, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 60_000])
COARSE_NS *= _MS
_LONG_NAME, _LONGEST_NAME = 100, 1024


def _bounds(per_decade: int) -> Array:
    spaced = [
        float(f"{10 ** (at / per_decade):.3g}") for at in range(2 * per_decade, 18 * per_decade)
    ]
    return np.union1d(np.array([*spaced, 1 << 62], np.int64), COARSE_NS)


_FINE_NS, _WIDE_NS = _bounds(48), _bounds(12)  # 5% and 21% apart
# It begins with one set of characters, and so skips quickly over all others.
_NUMBER = re.compile(
    r"""[0-9a-fA-F](?i:
        [0-9a-f]{7}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}  # a UUID
      | (?<![0-9a-z].)(?=[0-9a-f]{7})(?:(?<=[0-9])|(?=[a-f]*[0-9]))[0-9a-f]+(?![0-9a-z])  # a hash
      | (?<=[0-9])(?!(?:(?<=[a-z].)[0-9]?|(?<=[a-z][0-9].))(?!x[0-9])[a-z])  # not as in GPT2Model
        [0-9]*(?:\.[0-9]+)?
    )""",
    re.VERBOSE | re.ASCII,
)
_ZEROS = str.maketrans("123456789", "0" * 9)


def _family(name: str) -> str:
    return _NUMBER.sub("N", name[:_LONGEST_NAME])


# What names have in common that differ only by a number or an id.
family_of = Memo(_family, 1 << 12)


def families_of(names: list[str]) -> list[str]:
    """For names that may never come again, and so are not worth caching."""
    searched = Memo(_family)

    def of_long(name: str) -> str:
        """Those that differ only in their digits are searched once."""
        family = searched[name[:_LONGEST_NAME].translate(_ZEROS)]
        return _family(name) if "0" in family else family

    return [_NUMBER.sub("N", name) if len(name) < _LONG_NAME else of_long(name) for name in names]


class Bucket(NamedTuple):
    upper_ns: int
    spans: int
    total_ns: int
    max_ns: int
    max_start_ns: int


def latencies(names: Array, starts: Array, durations: Array) -> Tally:
    distinct, index = factorize(names)
    shown, size = _shown(distinct), len(_FINE_NS)
    slots = {name: at for at, name in enumerate(dict.fromkeys(shown.values()))}
    own = np.array([slots[shown[name]] for name in distinct]).take(index)
    cells, rows = np.unique(own * size + _FINE_NS.searchsorted(durations), return_inverse=True)
    listed, uppers = list(slots), _FINE_NS.take(cells % size).tolist()
    keys = [f"{listed[at]}\n{ns}" for at, ns in zip((cells // size).tolist(), uppers, strict=True)]
    return with_longest(tally_indexed(keys, rows, durations), rows, durations, starts)


def _shown(names: list[str]) -> dict[str, str]:
    """A name stands for itself until there is another of its family."""
    families: dict[str, set[str]] = {}
    for name in names:
        families.setdefault(family_of[name], set()).add(name)
    return {
        name: name[:_LONGEST_NAME] if len(own) == 1 else family
        for family, own in families.items()
        for name in own
    }


def split_key(key: str) -> tuple[str, int]:
    """A hub or a store can hold anything."""
    name, _, upper = key.rpartition("\n")
    is_bound = len(upper) < 20 and upper.isascii() and upper.isdigit()
    return (name, min(int(upper), 1 << 62)) if is_bound else (key, 1 << 62)


def folded(table: Tally, most: int, is_rough: bool = True) -> Tally:
    """With one name for each family, and `most` of them. If it may be rough, in fewer rows too."""
    parts = list(map(split_key, table.names))
    shown = _shown(names := [name for name, _ in parts])
    by_name = Tally(names, table.values).renamed(shown.__getitem__)
    kept = set(by_name.heaviest(most).names)
    shown = {name: own if own in kept else OTHER for name, own in shown.items()}
    uppers = np.array([upper for _, upper in parts], np.int64)
    keys = [f"{shown[name]}\n{upper}" for name, upper in parts]
    if is_rough and len(set(keys)) > 4 * most:
        wide = _WIDE_NS.take(_WIDE_NS.searchsorted(uppers)).tolist()
        keys = [f"{shown[name]}\n{upper}" for (name, _), upper in zip(parts, wide, strict=True)]
    return table.renamed(dict(zip(table.names, keys, strict=True)).__getitem__)


def distributions(table: Tally) -> Iterator[tuple[str, list[Bucket]]]:
    """Each name's buckets, the quickest first."""
    found: dict[str, list[Bucket]] = {}
    counts, totals = table.values[:, COUNT], table.values[:, NS]
    means = np.column_stack([totals // np.maximum(counts, 1), np.zeros_like(totals)])
    longest = means if table.longest is None else table.longest
    rows = np.column_stack([counts, totals, longest]).tolist()
    for key, own in zip(table.names, rows, strict=True):
        name, upper_ns = split_key(key)
        if own[0] > 0:
            found.setdefault(name, []).append(Bucket(upper_ns, *own))
    return ((name, sorted(own)) for name, own in found.items())


def percentile_ns(buckets: list[Bucket], share: float) -> int:
    """By nearest rank. Within a bucket, durations are taken to lie evenly around its mean."""
    rank = max(math.ceil(share * sum(bucket.spans for bucket in buckets) - 1e-9), 1)
    for bucket in buckets:
        if rank == bucket.spans:
            return bucket.max_ns
        if rank < bucket.spans:
            lowest_ns = 2 * bucket.total_ns // bucket.spans - bucket.max_ns
            return lowest_ns + (bucket.max_ns - lowest_ns) * (rank - 1) // (bucket.spans - 1)
        rank -= bucket.spans
    return 0
