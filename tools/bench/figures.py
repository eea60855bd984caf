"""Prints each figure beside its peer and its target, as soon as it is measured."""

import math
import statistics
from collections.abc import Iterable, Sequence

import numpy as np

failed_checks: list[str] = []


def _rounded(value: float) -> str:
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.3f}" if value < 2 else f"{value:.1f}"


def show(
    measure: str,
    value: float,
    unit: str,
    peer: tuple[str, float] | None = None,
    *,
    at_least: float = -math.inf,
    at_most: float = math.inf,
    note: str = "",
) -> None:
    """The target is in the same unit as the value."""
    parts = [f"{measure:<60}{_rounded(value):>10} {unit:<5}"]
    if peer and peer[1]:
        parts.append(f"{value / peer[1]:.3g}x {peer[0]} ({_rounded(peer[1])})")
    if math.isfinite(at_least):
        parts.append(f"[{'met' if value >= at_least else 'MISSED'}: at least {_rounded(at_least)}]")
    if math.isfinite(at_most):
        parts.append(f"[{'met' if value <= at_most else 'MISSED'}: at most {_rounded(at_most)}]")
    print("  ".join([*parts, note]).rstrip(), flush=True)


def show_tail(
    measure: str,
    times_ms: list[float],
    most_ms: float,
    peer: tuple[str, list[float]] | None = None,
) -> None:
    median_ms, p99_ms, worst_ms = np.percentile(times_ms, [50, 99, 100])
    note = f"median {median_ms:.1f}, worst {worst_ms:.1f}, of {len(times_ms):,}"
    peers_p99 = (peer[0], float(np.percentile(peer[1], 99))) if peer else None
    show(f"{measure}, p99", p99_ms, "ms", peers_p99, at_most=most_ms, note=note)


def check(claim: str, holds: bool) -> None:
    print("ok    " if holds else "FAILED", claim, flush=True)
    if not holds:
        failed_checks.append(claim)


def medians(rounds: Iterable[Sequence[float]]) -> list[float]:
    """Of each column. Rivals take turns within a round, so that they meet the same noise."""
    return [statistics.median(column) for column in zip(*rounds, strict=True)]
