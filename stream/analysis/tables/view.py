"""Tables as they are shown: with the estimates filled in, and with start-up apart."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from ...model.digest import STEPS, Tables, merge_tables
from ...model.extent import CPU
from ...model.sampling import NOT_OBSERVED
from ...model.tally import COUNT, NS, OTHER, Tally, merge, tally_of
from ..time.idle import STARTUP, UNOBSERVED, by_cause
from .declarations import EARLIER_PARTS, ESTIMATES, STARTUP_PARTS, TABLES

_UNKNOWN_CAUSE = f"{UNOBSERVED}:"
_SEPARATORS = {"idle": ":", "symptoms": ":", "lines": "\n"}  # after what trimming keeps of a name


def as_shown(tables: Tables) -> Tables:
    """What could not be estimated stays as not observed. Start-up becomes a cause of idle time."""
    has_startup, shown = ("startup", CPU) in tables, {}
    for table, device in tables:
        if TABLES[table].estimate_of or (TABLES[table].startup_of and not has_startup):
            continue
        tally = _with_estimates(table, device, tables)
        if has_startup and (part := tables.get((STARTUP_PARTS.get(table, ""), device))):
            tally = _without_startup(table, tally, part)
        if earlier := tables.get((EARLIER_PARTS.get(table, ""), device)):
            tally = without_part(table, tally.narrowed(), earlier)
        shown[table, device] = tally
    return shown


def _with_estimates(table: str, device: int, tables: Tables) -> Tally:
    exact, estimates = tables[table, device], tables.get((ESTIMATES.get(table, ""), device))
    if table == "cpu_ops" and estimates:
        return merge([exact, estimates])
    if table == "ops":
        return _filled_in(exact, estimates, NOT_OBSERVED)
    if table == "idle" and ("coverage", CPU) in tables:
        exact = exact.renamed(lambda key: _UNKNOWN_CAUSE if _is_unobserved(key) else key)
        return _filled_in(exact, estimates, _UNKNOWN_CAUSE)
    if table == "step_causes" and (idle := tables.get((ESTIMATES["idle"], device))):
        return _filled_in(exact, by_cause(idle), _UNKNOWN_CAUSE)
    return exact


def _is_unobserved(key: str) -> bool:
    return key == NOT_OBSERVED or key.startswith(_UNKNOWN_CAUSE)


def _filled_in(exact: Tally, estimates: Tally | None, unknown: str) -> Tally:
    if not estimates or unknown not in exact.names:
        return exact
    values, at = exact.values.copy(), exact.names.index(unknown)
    # Time that has waited for its context comes all at once, which a short stretch cannot hold.
    fitting = min(values[at, NS] / max(estimates.values[:, NS].sum(), 1), 1)
    estimated = (estimates.values * fitting).astype(np.int64)
    values[at] = np.maximum(values[at] - estimated.sum(axis=0), 0)
    if values[at, NS] <= len(estimated):  # only what rounding has left
        estimated[estimated[:, NS].argmax(), NS] += values[at, NS]
        values[at] = 0
    merged = merge([exact._replace(values=values), Tally(estimates.names, estimated)])
    is_kept = (merged.values[:, NS] != 0) | [name == STEPS for name in merged.names]
    return merged.take(is_kept.nonzero()[0].tolist())


def _without_startup(table: str, whole: Tally, startup: Tally) -> Tally:
    rest = without_part(table, whole, startup)
    moved = tally_of({f"{STARTUP}:": int(whole.values[:, NS].sum() - rest.values[:, NS].sum())})
    return merge([rest, moved]) if table == "idle" else rest


def without_part(table: str, whole: Tally, part: Tally) -> Tally:
    """The two were trimmed apart, so one can have a row that the other has folded into another."""
    taken = dict(zip(part.names, part.values.tolist(), strict=True))
    values = np.maximum(whole.values - [taken.get(name, (0, 0)) for name in whole.names], 0)
    separator = _SEPARATORS.get(TABLES[table].startup_of or table, "\0")
    times, unmatched = whole.column(), Counter[str]()
    for name, time_ns in part.column().items():
        unmatched[name.partition(separator)[0]] += max(time_ns - times.get(name, 0), 0)
    # A folded row has the shortest name of its family, and `other` takes what is left.
    order = sorted(enumerate(whole.names), key=lambda row: (row[1] == OTHER, len(row[1])))
    for at, name in order if unmatched.total() else ():
        family = name.partition(separator)[0]
        moved_ns = min(unmatched.total() if name == OTHER else unmatched[family], values[at, NS])
        values[at, NS] -= moved_ns
        unmatched[family] -= moved_ns
    return whole._replace(values=values).take(values[:, NS].nonzero()[0].tolist())


def only_estimates(tables: Tables) -> Tables:
    """GPU and idle time with their estimates, and without the rest, which later ones can lower."""
    parts = []
    for (table, device), tally in tables.items():
        if (shown := TABLES[table].estimate_of or table) in ("ops", "idle"):
            if known := [at for at, key in enumerate(tally.names) if not _is_unobserved(key)]:
                parts.append({(shown, device): tally.take(known)})
    return merge_tables(parts)


def coverage_of(all_tables: Iterable[Tables]) -> float | None:
    """The share of the time in which ops were observed, or None if nothing is an estimate."""
    sampled = [tables for tables in all_tables if ("coverage", CPU) in tables]
    found = [tables["coverage", CPU] for tables in sampled]
    missed_ns = sum(tally.column().get(UNOBSERVED, 0) for tally in found)
    if not missed_ns and not any(tally.column(COUNT).get(UNOBSERVED) for tally in found):
        return None
    return 1 - missed_ns / max(sum(map(_period_ns, sampled)), 1)


def _period_ns(tables: Tables) -> int:
    """Of one process. The time before its first stretch is only in the account of its time."""
    splits = [tally.column() for (table, _), tally in tables.items() if table == "split"]
    accounted_ns = max((split.get("busy", 0) + split.get("idle", 0) for split in splits), default=0)
    if before_gpu := tables.get(("idle", CPU)):
        accounted_ns += sum(before_gpu.column().values())
    return max(accounted_ns, sum(tables["coverage", CPU].column().values()))
