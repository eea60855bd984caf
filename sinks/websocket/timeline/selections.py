"""The summary of a stretch on the page."""

from collections.abc import Sequence

from ....stream.model.rows import Period
from ....stream.recording.recording import Recording
from ....stream.recording.selection import between
from ....stream.recording.summarise import summarise
from ....stream.recording.summary import Summary
from ....stream.wire.store.summaries import as_minutes

EXACT_ROWS = 150_000  # of memory, which is read within the viewers' share of the CPU
_LONGEST_STEP_NS = 3600 * 10**9


def summary_of(
    recording: Recording, period: Period, keys: Sequence[int], most_rows: int, with_stacks: bool
) -> Summary:
    """Of the processes with these keys, in their order."""
    selection = between(recording.processes(), period, lambda process: process.key in keys)
    if not selection.periods:
        return Summary({}, [], period, 0, [], [], [])
    ordered = sorted(selection.periods.items(), key=lambda own: keys.index(own[0].process.key))
    selection.periods = dict(ordered)
    summary = summarise(recording, selection, most_rows, with_stacks, with_goodput=False)
    for recorded, (_, to_ns) in selection.periods.items() if not most_rows else ():
        own = summary.processes[recorded.process]
        if not own.periods["steps"].any():  # while following a job whose steps are longer
            steps = recording.steps({recorded: (to_ns - _LONGEST_STEP_NS, to_ns)})[recorded]
            own.periods = as_minutes(steps.between(len(steps) - 1, len(steps)))
    counted = [own.extent.gpu_period or own.period for own in selection.periods]
    if summary.is_exact:  # the page says which part of the stretch the time split is for
        start_ns = max(summary.period[0], min(start for start, _ in counted))
        end_ns = min(summary.period[1], max(end for _, end in counted))
        summary.period = start_ns, max(end_ns, start_ns)
    return summary
