"""What was said of a choice: its incidents, its losses, and how its ranks compare."""

from collections import deque
from typing import Any

import msgspec
import numpy as np

from ...stream.analysis.incidents.policy import POLICIES, policy_of, subject_of
from ...stream.analysis.incidents.tracker import IncidentTracker, describe_incident
from ...stream.analysis.ranks.stragglers import JobSummary, Straggler
from ...stream.model.batch import Batch
from ...stream.model.digest import Digest, Tables
from ...stream.model.incident import Incident, ReportedIncident
from ...stream.model.losses import NO_END, Dropped, Ledger, Loss
from ...stream.model.process import Process
from ...stream.model.rows import NO_ROWS
from ...stream.wire.store.processes import StoredProcess
from ...stream.wire.store.summaries import calls_from
from ...stream.wire.store.tables import Collectives, Incidents, Losses, Minutes
from .missing import missing_from
from .selection import ResolvedSelection
from .store import Store, split_by_process

MAX_INCIDENTS = 10_000
_MOST_CALLS = 100_000  # that are matched anew


class _Verdict(msgspec.Struct):
    matched: int = 0
    inferred: int = 0
    in_step: bool = True
    straggler: tuple[float, str, bool] | None = None
    line: str = ""
    lacks_sequence: bool = False


def _decoded(text: str, sort: type[Any]) -> Any:
    try:
        return msgspec.json.decode(text, type=sort)
    except msgspec.DecodeError:
        return sort()


def incidents_of(store: Store, choice: ResolvedSelection) -> list[ReportedIncident]:
    """The latest, in order of time. A hang or a slowdown belongs to all the time that it lasts."""
    stored = {one.id: one for one in choice.periods}
    found: deque[tuple[Process, Incident]] = deque(maxlen=MAX_INCIDENTS)
    going_on: dict[tuple[str, str], Incident] = {}
    lasting = [name for name, policy in POLICIES.items() if policy.is_lasting or policy.ends]
    for rows in store.scan(Incidents, min(one.start_ns for one in stored.values())):
        for key, own in split_by_process(rows, stored):
            from_ns, to_ns = choice.periods[stored[key]]
            starts, ends = own["start_ns"], own["end_ns"]
            is_inside = (ends > from_ns) & (starts < to_ns) | (starts >= from_ns) & (ends <= to_ns)
            is_inside |= choice.is_whole
            for at in (is_inside | np.isin(own["type"], lasting)).nonzero()[0].tolist():
                sort, details = own["type"][at], _decoded(own["details"][at], dict)
                one = Incident(sort, int(starts[at]), int(ends[at]), own["text"][at], details)
                if is_inside[at]:
                    found.append((stored[key].process, one))
                elif one.end_ns <= from_ns and policy_of(sort).is_lasting:
                    going_on[key, sort] = one
                elif one.end_ns <= from_ns:
                    going_on.pop((key, subject_of(one)), None)
    found.extend((stored[key].process, one) for (key, _), one in going_on.items())
    ordered = sorted(found, key=lambda one: (one[1].start_ns, one[1].end_ns, one[0].rank))
    return [describe_incident(*one, number) for number, one in enumerate(ordered, 1)]


def losses_of(store: Store, choice: ResolvedSelection) -> list[tuple[str, Loss]]:
    """Each with its process. Those of a killed agent, which has none, concern every process."""
    periods, names = choice.by_id, ("stage", "reason", "count", "start_ns", "end_ns")
    found = list(missing_from(store, choice))
    for rows in store.scan(Losses, *choice.period if not choice.is_whole else ()):
        for key, *values in zip(
            *(rows[name].tolist() for name in ("process", *names)), strict=True
        ):
            loss = Loss(*values)
            is_general = not loss.count and loss.stage != "job" and loss.end_ns != NO_END
            is_inside = loss.end_ns >= choice.period[0] and loss.start_ns <= choice.period[1]
            if key in periods or (is_general and is_inside):
                found.append((key, loss))
    return found


def dropped_in(store: Store, choice: ResolvedSelection) -> list[Dropped]:
    """As a ledger lists them, with the files that have been found damaged so far."""
    ledger, losses = Ledger(), [loss for _, loss in losses_of(store, choice)]
    for loss in (*store.damaged.values(), *losses):
        ledger.record(loss)
    return ledger.listed()


def job_of(ranks: dict[StoredProcess, Minutes]) -> JobSummary:
    """As the agent had it at the end of these minutes."""
    ranks = dict(sorted(ranks.items(), key=lambda one: one[0].process.rank))
    told = {one: [_decoded(text, _Verdict) for text in own["job"]] for one, own in ranks.items()}
    latest = {  # a minute that was recovered from trace files says nothing
        stored.process.rank: _decoded(texts[-1], _Verdict)
        for stored, minutes in ranks.items()
        if len(texts := minutes["job"][minutes["job"] != "{}"])
    }
    named = [
        Straggler(rank, one.straggler[0], one.straggler[1], one.straggler[2], one.line)
        for rank, one in latest.items()
        if one.straggler
    ]
    return JobSummary(
        job=next(iter(ranks)).process.job,
        ranks=len({one.process.rank for one in ranks}),
        matched=max(sum(one.matched for one in own) for own in told.values()),
        inferred=max(sum(one.inferred for one in own) for own in told.values()),
        lacks_sequence=any(one.lacks_sequence for one in latest.values()),
        in_step=all(one.in_step for one in latest.values()),
        waited_ns=[(one.process.rank, int(own["waited_ns"].sum())) for one, own in ranks.items()],
        stragglers=named,
    )


def job_matched_anew(
    store: Store, choice: ResolvedSelection, ranks: dict[StoredProcess, Tables]
) -> tuple[JobSummary, list[ReportedIncident]] | None:
    """The job and its stragglers, from the latest collectives that are left, if any are."""
    files, count = store.files(Collectives, *choice.period), 0
    ids, from_ns, to_ns = [one.id for one in ranks], *choice.period
    for file in reversed(files):
        with store.skipping(file), store.open(file, Collectives) as decoder:
            count += len(decoder.read(Collectives, columns=["start_ns"]))
        if count > _MOST_CALLS:
            from_ns = max(from_ns, file.start_ns)
            break
    calls = store.by_process(Collectives, ids, from_ns, to_ns)
    if not all(map(len, calls.values())):
        return None
    answers = IncidentTracker()
    for one, tables in ranks.items():
        digest = Digest(*choice.periods[one], tables, collectives=calls_from(calls[one.id]))
        answers.add(Batch(one.process, NO_ROWS, to_ns, digest=digest))
    ((name, job),) = answers.jobs.items()
    job.judge(at_once=True)
    by_rank = {one.process.rank: one.process for one in ranks}
    said = [
        describe_incident(
            by_rank[one.rank], Incident("straggler", to_ns, to_ns, one.text, one.details), 0
        )
        for one in job.stragglers
    ]
    return job.summary(name), said
