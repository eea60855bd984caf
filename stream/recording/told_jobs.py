"""How the ranks of a job compare, from what its agent made of each minute."""

import statistics

import msgspec
from msgspec import structs

from ..analysis.ranks.job_summary import JobSummary, Straggler
from ..analysis.ranks.replay.causes import LEAST_ON_GPU
from ..analysis.ranks.replay.layout import layout_of
from ..analysis.ranks.waits import LEAST_SHARE
from ..model.digest import Standing
from ..model.recorded import RecordedProcess
from ..model.verdict import NO_OUTLINES, OF_NO_RANK, Cause, Replay
from ..wire.store.tables import Minutes


def as_told(ranks: dict[RecordedProcess, Minutes]) -> JobSummary:
    standings: dict[int, list[Standing]] = {}
    for recorded, minutes in ranks.items():
        standings[recorded.process.rank] = [
            _standing(text) for text in minutes["job"] if text != "{}"
        ]
    latest = [own[-1] for own in standings.values() if own]
    of_job = [minute for own in standings.values() for minute in own if minute.replay]
    last = of_job[-1] if of_job else Standing()
    replay = _mean_replay([minute.replay for minute in of_job if minute.replay])
    stages = {
        rank: minute.stage
        for rank, own in standings.items()
        for minute in own
        if minute.stage is not None
    }
    costs = {
        rank: [minute.cost for minute in own if minute.cost is not None]
        for rank, own in standings.items()
    }
    named = (_straggler(rank, own, replay) for rank, own in standings.items())
    return JobSummary(
        job=next(iter(ranks)).process.job,
        ranks=len(standings),
        matched=max(sum(minute.matched for minute in own) for own in standings.values()),
        inferred=max(sum(minute.inferred for minute in own) for own in standings.values()),
        lacks_sequence=any(minute.lacks_sequence for minute in latest),
        in_step=all(minute.in_step for minute in latest),
        waited_ns=[(own.process.rank, int(rows["waited_ns"].sum())) for own, rows in ranks.items()],
        stragglers=sorted(filter(None, named), key=lambda late: -late.share),
        doubt=last.doubt,
        replay=replay,
        layout=layout_of(stages, last.group_sizes) if stages else None,
        costs=[(rank, round(statistics.fmean(own), 4)) for rank, own in costs.items() if own],
        transfer_shares=last.transfer_shares,
    )


def _standing(text: str) -> Standing:
    try:
        return msgspec.json.decode(text, type=Standing)
    except msgspec.DecodeError:
        return Standing()


def _mean_replay(minutes: list[Replay]) -> Replay:
    """Of the minutes that had a verdict. A cause keeps the words of the last that had it."""
    judged = [replay for replay in minutes if not replay.no_verdict and replay.step_ns]
    if not judged:
        return minutes[-1] if minutes else Replay(no_verdict=NO_OUTLINES)
    by_cause: dict[tuple[str, int], list[Cause]] = {}
    for cause in (cause for replay in judged for cause in replay.causes if cause.ranks):
        is_of_one_place = cause.rule not in OF_NO_RANK
        by_cause.setdefault((cause.rule, min(cause.ranks) * is_of_one_place), []).append(cause)
    causes = [_mean_cause(own, len(judged)) for own in by_cause.values()]
    # Each minute lasts as long as the others, so the steps of a fast one count for more.
    step_ns = statistics.harmonic_mean([replay.step_ns for replay in judged])

    def mean_ns(field: str) -> int:
        return round(
            step_ns * statistics.fmean(getattr(own, field) / own.step_ns for own in judged)
        )

    return structs.replace(
        judged[-1],
        step_ns=round(step_ns),
        replayed_ns=mean_ns("replayed_ns"),
        even_ns=mean_ns("even_ns"),
        transfer_share=round(statistics.fmean(replay.transfer_share for replay in judged), 4),
        causes=sorted(
            (own for own in causes if own.share >= LEAST_ON_GPU), key=lambda own: -own.share
        ),
    )


def _mean_cause(told: list[Cause], minutes: int) -> Cause:
    last = next((cause for cause in reversed(told) if cause.line or cause.kernel), told[-1])
    others = [cause.other_share for cause in told if cause.other_share is not None]
    other = round(sum(others) / minutes, 4) if others else None
    return structs.replace(
        last, share=round(sum(own.share for own in told) / minutes, 4), other_share=other
    )


def _straggler(rank: int, minutes: list[Standing], replay: Replay) -> Straggler | None:
    """With no replay, its share is the mean over the collectives of these minutes."""
    if not (named := [(minute, minute.straggler) for minute in minutes if minute.straggler]):
        return None
    matched = sum(minute.matched for minute in minutes)
    share = sum(minute.matched * verdict[0] for minute, verdict in named) / max(matched, 1)
    shares = [own.share for own in replay.causes if own.rule == "straggler" and rank in own.ranks]
    if not shares and share < LEAST_SHARE:
        return None
    minute, (_, instead, inferred) = named[-1]
    return Straggler(rank, max(shares, default=share), instead, inferred, minute.line)
