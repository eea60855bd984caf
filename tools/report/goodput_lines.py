"""Goodput in a terminal."""

from collections.abc import Iterator

from rich.console import Group, RenderableType

from ...stream.model.text import duration_text, short_label
from ...stream.recording.goodput import LOSSES, JobGoodput, TotalGoodput
from ...stream.recording.job_time import REPEATED
from .. import terminal

_JOBS_SHOWN = 4
_UNITS = (7200e9, 3600e9, "h"), (600e9, 60e9, "min")  # each from some length on


def _time_text(time_ns: int) -> str:
    longer = (f"{time_ns / size:,.1f} {unit}" for least, size, unit in _UNITS if time_ns >= least)
    return next(longer, duration_text(time_ns))


def goodput_tables(total: TotalGoodput | None) -> Iterator[RenderableType]:
    jobs = total.jobs if total else []
    if len(jobs) > _JOBS_SHOWN:
        yield terminal.line(
            f"The goodput of the last {_JOBS_SHOWN} jobs; choose another with --job."
        )
    for job in jobs[-_JOBS_SHOWN:]:
        yield Group(*_table(job, len(jobs) > 1), *map(terminal.line, _notes(job)))


def _table(job: JobGoodput, is_one_of_several: bool) -> Iterator[RenderableType]:
    def cells(label: str, steps: int | None, time_ns: int, gpu_hours: float) -> list[str]:
        counted, hours = "" if steps is None else f"{steps:,}", f"{gpu_hours:,.{digits}f}"
        share = terminal.share(time_ns, job.wall_ns)
        return [label, counted, _time_text(time_ns), share, *[hours] * bool(job.gpu_hours)]

    digits = 1 if job.gpu_hours >= 100 else 4
    rows = [
        cells("productive steps", job.productive_steps, job.productive_ns, job.productive_gpu_hours)
    ]
    for part, time_ns in job.lost_ns.items():
        steps = job.repeated_steps if part == REPEATED else None
        rows += [cells(LOSSES[part], steps, time_ns, job.lost_gpu_hours[part])] * bool(time_ns)
    rows.append(cells("wall time", None, job.wall_ns, job.gpu_hours))
    heading = "Goodput" + (f" of run {job.runs[0]}" if is_one_of_several else "")
    heading += f" and its {_restarts(job)}" if is_one_of_several and job.restarts else ""
    heading += f" with {_restarts(job)}" if not is_one_of_several and job.restarts else ""
    return terminal.table(
        [heading, "Steps", "Time", "Share", *["GPU hours"] * bool(job.gpu_hours)], rows
    )


def _restarts(job: JobGoodput) -> str:
    return f"{job.restarts:,} restart{'s' * (job.restarts > 1)}"


def _notes(job: JobGoodput) -> Iterator[str]:
    if job.assumption:
        yield job.assumption
    if (steps := job.best_checkpoint_interval_steps) and job.best_checkpoint_interval_ns:
        yield (
            f"At this rate of failures, a checkpoint every {steps:,} step{'s' * (steps > 1)} "
            f"({_time_text(job.best_checkpoint_interval_ns)} of steps) would lose least."
        )


def goodput_lines(total: TotalGoodput | None) -> Iterator[RenderableType]:
    """A line for each of the latest jobs, with its three largest losses."""
    for job in total.jobs[-_JOBS_SHOWN:] if total else ():
        largest = sorted(job.lost_ns.items(), key=lambda own: -own[1])[:3]
        lost = (f"{LOSSES[part]} {terminal.share(ns, job.wall_ns)}" for part, ns in largest if ns)
        name = f"{short_label(job.job)}: " if total and len(total.jobs) > 1 and job.job else ""
        share = terminal.share(job.productive_ns, job.wall_ns)
        yield terminal.line(
            ", ".join([f"{name}goodput {share} of {_time_text(job.wall_ns)}", *lost])
        )
