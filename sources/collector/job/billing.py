"""Measures the time that our Python takes from the job, for the agent's bill.

Reading the clock would double the cost of the cheapest calls. So once in each turn of them, one is
rehearsed, with nothing recorded, and the turn is charged at that price. The rest are timed.
"""

from __future__ import annotations

import itertools
from time import perf_counter_ns
from types import SimpleNamespace
from typing import Any, Callable

REHEARSAL = "kinestream.rehearsal"  # the collector does not record this name
CALLS_IN_A_TURN = 512  # as in native/collector.h
LONGEST_NS = 50_000  # or the thread was interrupted
_COLD_FACTOR = 1.2  # a real call finds the caches colder than a rehearsal does

_spent: Any = SimpleNamespace(value=0)
_timing_ns = 0  # what `start` and `stop` take, outside the time between them


def connect(library: Any) -> None:
    global _spent, _timing_ns
    import ctypes

    prices = (_time_of(lambda: stop(start(), 0)) - _time_of(lambda: None) for _ in range(9))
    _timing_ns = max(sorted(prices)[4], 0)
    _spent = ctypes.c_int64.in_dll(library, "ks_python_ns")


def turns() -> Callable[[], bool]:
    """A function to call with each call, which says whether that ends a turn."""
    return itertools.cycle([False] * (CALLS_IN_A_TURN - 1) + [True]).__next__


def _time_of(call: Callable[[], object]) -> int:
    began_ns = perf_counter_ns()
    call()
    return perf_counter_ns() - began_ns


def charge_turn(profiled: Callable[[], object], unprofiled: Callable[[], object]) -> None:
    before_ns = _spent.value
    prices = sorted([_time_of(profiled) - _time_of(unprofiled) for _ in range(3)])
    price_ns = min(max(prices[1], 0) * _COLD_FACTOR, LONGEST_NS)
    _spent.value = before_ns + int(CALLS_IN_A_TURN * price_ns)


def start() -> tuple[Any, int, int]:
    return _spent, _spent.value, perf_counter_ns()


def stop(started: tuple[Any, int, int], longest_ns: int = LONGEST_NS) -> None:
    """Charges the time since `start`, in place of whatever was charged within it."""
    spent, before_ns, began_ns = started
    took_ns = perf_counter_ns() - began_ns
    spent.value = before_ns + _timing_ns + (took_ns if took_ns < longest_ns else longest_ns)
