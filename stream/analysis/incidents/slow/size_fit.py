"""Fits times to sizes: a constant, each size and some products, none with a negative cost."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ....columns.table import Array

_ROWS_FOR_A_TERM, _FEWEST_TERMS, _MOST_MULTIPLIED = 4, 3, 3
_OUTLIER = 2  # times the first fit
_COUNTER_CORRELATION = 0.9  # with the order of arrival, as an id or a timestamp has
_SIZE_CORRELATION = 0.8  # with the time, as inputs that come sorted by length have
_ONE = -1  # in place of a column
_Factor = tuple[int, int | None]  # a column, or the difference of two


def _correlation(first: Array, second: Array) -> float:
    """Of their ranks, so that one stall changes little."""
    ranks = [np.unique(values, return_inverse=True)[1] for values in (first, second)]
    return float(np.corrcoef(ranks[0], ranks[1])[0, 1]) if ranks[0].any() and ranks[1].any() else 0


def varying(sizes: Array, times: Array) -> list[int]:
    """The columns that could be a size."""

    def counts(column: Array) -> bool:
        is_rising = _correlation(np.arange(len(column)), column) > _COUNTER_CORRELATION
        is_rising &= 2 * len(np.unique(column)) > len(column)
        return is_rising and _correlation(column, times) < _SIZE_CORRELATION

    columns = enumerate(sizes.T)
    return [at for at, column in columns if column.min() < column.max() and not counts(column)]


def _factors(sizes: Array, columns: Sequence[int]) -> Iterator[_Factor]:
    """Each size, and what is left of it without a part, as of a prompt without cached tokens."""
    yield from ((column, None) for column in columns)
    for whole, part in itertools.permutations([*columns, _ONE], 2):
        shares = sizes[:, part] / np.maximum(sizes[:, whole], 1e-9)
        if part != _ONE and 0.5 < shares.max() <= 1:
            yield whole, part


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
        sizes = np.column_stack([sizes, np.ones(len(times))])
        values = {
            (whole, part): sizes[:, whole] - (0 if part is None else sizes[:, part])
            for whole, part in _factors(sizes, columns)
        }
        # Both correlations, since a rare large size shows only in the plain one.
        fits = {
            factor: max(_correlation(own, times), np.corrcoef(own, times)[0, 1])
            for factor, own in values.items()
            if own.min() < own.max() and times.min() < times.max()
        }
        best = sorted(fits, key=lambda factor: -fits[factor])
        pairs = itertools.combinations_with_replacement(best[:_MOST_MULTIPLIED], 2)
        singles = [(factor,) for factor in best]
        possible = [(), *singles[:_MOST_MULTIPLIED], *pairs, *singles[_MOST_MULTIPLIED:]]
        possible = possible[: max(len(times) // _ROWS_FOR_A_TERM, _FEWEST_TERMS)]
        terms = np.column_stack(
            [np.prod([sizes[:, _ONE], *map(values.__getitem__, term)], axis=0) for term in possible]
        )
        # Relative to its own time, a stall is wrong by less than the whole, and so pulls little.
        expected = np.maximum(terms @ _least_squares(terms, times, times), 1)
        is_usual = times <= _OUTLIER * np.median(times / expected) * expected
        weights = _least_squares(terms[is_usual], times[is_usual], expected[is_usual])
        self._terms = [own for own in zip(weights.tolist(), possible, strict=True) if own[0] > 0]
        self.expected = np.maximum(terms @ weights, 1)  # of those that it was fitted to
        shares = (terms * weights / self.expected[:, np.newaxis]).max(axis=0)
        telling = itertools.compress(possible, shares > 0.1)
        self.columns = {whole for term in telling for whole, _ in term}  # that time has grown with

    def __call__(self, sizes: Sequence[float]) -> float:
        total, sizes = 0.0, [*sizes, 1]
        for weight, term in self._terms:
            for whole, part in term:
                weight *= sizes[whole] if part is None else max(sizes[whole] - sizes[part], 0)
            total += weight
        return max(total, 1)
