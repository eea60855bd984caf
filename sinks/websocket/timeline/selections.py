"""The summary of a stretch that memory holds."""

from collections.abc import Mapping

from ....stream.analysis.ranks.stragglers import WINDOW_NS, Job, JobSummary
from ....stream.analysis.tables.view import as_shown
from ....stream.analysis.time.stretch import tables_between
from ....stream.model.process import Process
from ....stream.model.rows import Rows
from ....stream.recording.summary import ProcessSummary, Summary
from ....stream.wire.store.summaries import as_minutes, stored_steps
from ....stream.wire.store.tables import Minutes
from .digest_history import Period
from .items import overlapping
from .track import Track

EXACT_ROWS = 150_000  # a summary of more comes from the digests


def _exact(track: Track, from_ns: int, to_ns: int, most: int) -> Period | None:
    batches = track.batches(from_ns, to_ns)
    if None in batches or sum(len(one) for one in batches if one) > 4 * most:
        return None
    parts: list[Rows] = [overlapping(one.rows, from_ns, to_ns) for one in batches if one]
    if sum(map(len, parts)) > most:
        return None
    from_ns, to_ns = track.accounted(from_ns, to_ns)
    parts.append(track.open_spans)
    tables = tables_between(track.process, parts, from_ns, to_ns, track.devices, losses=track.gaps)
    return Period(from_ns, to_ns, tables)


def summary(
    tracks: list[Track],
    from_ns: int,
    to_ns: int,
    is_following: bool,
    jobs: Mapping[str, Job] | None = None,
) -> Summary:
    """The answers for a stretch. Near the present it sums digests, since kernels come late."""
    periods, is_exact = {}, True
    for track in tracks:
        found = None
        if (track.has_ended or not is_following) and not track.process.origin.is_summarised:
            found = _exact(track, from_ns, to_ns, EXACT_ROWS // len(tracks))
        if found is None and (found := track.digests.between(from_ns, to_ns)):
            is_exact = False
        if found:
            periods[track.process] = found
    # A verdict on stragglers is about the job's last minute.
    recent = {one.process.job for one in tracks if to_ns > one.clock_ns - WINDOW_NS}
    judged = [job.summary(key) for key, job in (jobs or {}).items() if key in recent]
    steps = {
        one.process: as_minutes(stored_steps(one.digests.latest_steps(from_ns, to_ns)))
        for one in tracks
    }
    return summary_of(periods, from_ns, to_ns, is_exact, judged, steps)


def summary_of(
    periods: dict[Process, Period],
    from_ns: int,
    to_ns: int,
    is_exact: bool,
    jobs: list[JobSummary],
    steps: dict[Process, Minutes],
) -> Summary:
    own = {
        process: ProcessSummary(
            as_shown(one.tables), periods=steps.get(process, Minutes()), lines_ns=_lines_apart(one)
        )
        for process, one in periods.items()
    }
    start_ns = min((one.start_ns for one in periods.values()), default=from_ns)
    end_ns = max((one.end_ns for one in periods.values()), default=to_ns)
    return Summary(own, [], (start_ns, end_ns), 0, [], [], [(None, job) for job in jobs], is_exact)


def _lines_apart(period: Period) -> tuple[int, int] | None:
    """The stretch of the lines, unless it is about that of the rest."""
    start_ns, end_ns = period.lines_ns or period[:2]
    off_ns = abs(start_ns - period.start_ns) + abs(end_ns - period.end_ns)
    return (start_ns, end_ns) if 4 * off_ns > period.end_ns - period.start_ns else None
