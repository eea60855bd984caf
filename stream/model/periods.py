"""A few periods of time, as plain lists."""

from collections.abc import Iterable

from .rows import Period


def without(periods: Iterable[Period], removed: Iterable[Period]) -> list[Period]:
    """The time of the first that none of the second has, as ordered periods that do not touch."""
    holes, left = _joined(removed)[::-1], []
    for start_ns, end_ns in _joined(periods):
        while holes and holes[-1][0] < end_ns:
            if start_ns < holes[-1][0]:
                left.append((start_ns, holes[-1][0]))
            start_ns = max(start_ns, holes[-1][1])
            if start_ns > end_ns:
                break  # it may reach into the next too
            holes.pop()
        if start_ns < end_ns:
            left.append((start_ns, end_ns))
    return left


def shared(periods: list[Period], others: Iterable[Period]) -> list[Period]:
    return without(periods, without(periods, others))


def _joined(periods: Iterable[Period]) -> list[Period]:
    joined: list[Period] = []
    for start_ns, end_ns in sorted(period for period in periods if period[0] < period[1]):
        if joined and start_ns <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], end_ns)
        else:
            joined.append((start_ns, end_ns))
    return joined
