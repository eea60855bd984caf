"""Fits times to sizes: a constant, each size and each product of two, none with a negative cost."""

import itertools
from collections.abc import Sequence

import numpy as np

from ...columns.table import Array

_ROWS_FOR_A_TERM = 4
_MOST_SIZES = 6
_OUTLIER = 2  # times the first fit
_COUNTER_CORRELATION = 0.9  # with the order of arrival, as an id or a timestamp has


def varying(sizes: Array) -> list[int]:
    """The columns that could be a size."""
    columns = enumerate(sizes.T)
    return [at for at, column in columns if column.min() < column.max() and not _counts(column)]


def _counts(column: Array) -> bool:
    values, ranks = np.unique(column, return_inverse=True)
    correlation = np.corrcoef(np.arange(len(column)), ranks)[0, 1]
    return bool(2 * len(values) > len(column) and correlation > _COUNTER_CORRELATION)


def _least_squares(terms: Array, times: Array, scales: Array) -> Array:
    """Of errors relative to `scales`. Each term that would get a negative weight is left out."""
    terms, times = terms / scales[:, np.newaxis], times / scales
    lengths = np.maximum(np.linalg.norm(terms, axis=0), 1e-300)
    terms = terms / lengths
    gram, moments = terms.T @ terms + 1e-9 * np.eye(len(lengths)), terms.T @ times
    used, weights = np.arange(len(lengths)), np.zeros(len(lengths))
    while (found := np.linalg.solve(gram[np.ix_(used, used)], moments[used])).min() < 0:
        used = np.delete(used, found.argmin())
    weights[used] = found
    return np.asarray(weights / lengths)


class SizeFit:
    def __init__(self, sizes: Array, times: Array, columns: Sequence[int]) -> None:
        columns = columns[:_MOST_SIZES]
        pairs = itertools.combinations_with_replacement(columns, 2)
        possible = [(), *((column,) for column in columns), *pairs]
        possible = possible[: max(len(times) // _ROWS_FOR_A_TERM, 1 + len(columns))]
        terms = np.column_stack([sizes[:, list(term)].prod(axis=1) for term in possible])
        # Relative to its own time, a stall is wrong by less than the whole, and so pulls little.
        expected = np.maximum(terms @ _least_squares(terms, times, times), 1)
        is_usual = times <= _OUTLIER * np.median(times / expected) * expected
        weights = _least_squares(terms[is_usual], times[is_usual], expected[is_usual])
        self._terms = [own for own in zip(weights.tolist(), possible, strict=True) if own[0] > 0]
        self.expected = np.maximum(terms @ weights, 1)  # of those that it was fitted to

    def __call__(self, sizes: Sequence[float]) -> float:
        total = 0.0
        for weight, term in self._terms:
            for column in term:
                weight *= sizes[column]
            total += weight
        return max(total, 1)
