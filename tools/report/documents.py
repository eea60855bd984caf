"""The contents of a report, as `--json` prints them. See docs/answers.md."""

from typing import Literal

from msgspec.structs import asdict, replace

from ...stream.analysis.ranks.job_summary import JobSummary
from ...stream.config.times import zone_text
from ...stream.model.incident import ReportedIncident
from ...stream.model.losses import Dropped, LeftOut
from ...stream.recording.goodput import TotalGoodput
from ...stream.recording.runs import Run
from ...stream.recording.summary import Summary, ranks_among
from ...stream.results.describe import describe_names, describe_time, without_waits
from ...stream.results.finding import Finding
from ...stream.results.findings import MOST_FINDINGS, findings_of
from ...stream.results.records import NameTables, ProcessTimes, Record, StepFigures
from ...stream.results.trend import TrendCell, step_figures, trend
from ...stream.wire.store.summaries import steps_from
from ...stream.wire.store.tables import Minutes, Steps

VERSION = 1
TREND_CELLS = 48


class Source(Record):
    start_ns: int
    end_ns: int
    zone: str
    detail: Literal["exact", "summaries"]


class ReportedStep(Record):
    number: int
    start_ns: int
    duration_ns: int
    gpu_pace_ns: int | None
    split_ns: dict[str, int]
    slow: bool
    phases_ns: dict[str, int] | None = None


class ReportedProcess(ProcessTimes, kw_only=True):
    run: int
    steps: Steps  # they can be very many, and go through `listed_steps` only when written


class ReportedJob(JobSummary, kw_only=True):
    run: int | None


class ReportedRun(NameTables):
    run: int
    start_ns: int
    end_ns: int
    unfinished: bool
    being_recorded: bool
    command: str
    job: str
    hosts: list[str]
    ranks: int
    trace_id: str | None
    group_trace_id: str | None
    step_times: StepFigures
    trend: list[TrendCell]


class ReportDocument(NameTables):
    version: int
    simulated: bool
    start_ns: int
    end_ns: int
    zone: str
    detail: Literal["exact", "summaries"]
    findings: list[Finding]
    runs: list[ReportedRun]
    activities: int
    dropped: list[Dropped]
    left_out: list[LeftOut]
    processes: list[ReportedProcess]
    incidents: list[ReportedIncident]
    jobs: list[ReportedJob]
    goodput: TotalGoodput | None


def report_of(summary: Summary, top: int) -> ReportDocument:
    numbers = {process: run.number for run in summary.runs for process in run.processes}
    processes = [
        ReportedProcess(
            **asdict(describe_time(process, own, top)), run=numbers[process], steps=own.steps_left
        )
        for process, own in summary.processes.items()
    ]
    for run, job in summary.jobs:
        members = (own for own in processes if run and own.run == run.number)
        without_waits(
            [row for own in members for gpu in own.devices for row in gpu.collectives], job
        )
    return ReportDocument(
        version=VERSION,
        simulated=summary.simulated,
        findings=_findings(summary),
        runs=[_describe_run(summary, run, top) for run in summary.runs],
        activities=summary.activities,
        dropped=summary.dropped,
        left_out=summary.left_out,
        processes=processes,
        incidents=summary.incidents,
        jobs=[
            ReportedJob(**asdict(job), run=run.number if run else None) for run, job in summary.jobs
        ],
        goodput=summary.goodput,
        **asdict(source_of(summary)),
        **asdict(describe_names([own.tables for own in summary.processes.values()], top)),
    )


def _findings(summary: Summary) -> list[Finding]:
    found = [
        replace(finding, run=run.number)
        for run in summary.runs
        for finding in findings_of(
            {process: own.tables for process, own in summary.of(run).items()},
            [job for owner, job in summary.jobs if owner in (run, None)],
            summary.stopped_ns(summary.of(run)),
        )
    ]
    return sorted(found, key=lambda finding: -finding.saving_ns)[:MOST_FINDINGS]


def listed_steps(steps: Steps) -> list[ReportedStep]:
    return [
        ReportedStep(
            step.number,
            step.start_ns,
            step.end_ns - step.start_ns,
            step.time_ns if step.split else None,
            step.split,
            step.is_slow,
            step.phases or None,
        )
        for step in steps_from(steps)
    ]


def source_of(summary: Summary) -> Source:
    start_ns, end_ns = summary.period
    return Source(
        start_ns, end_ns, zone_text(start_ns, end_ns), "exact" if summary.is_exact else "summaries"
    )


def _describe_run(summary: Summary, run: Run, top: int) -> ReportedRun:
    members, first = summary.of(run), run.first
    periods = Minutes.concat(rank.periods for rank in ranks_among(members))
    shown = int(periods["start_ns"].min(initial=run.end_ns)), int(periods["end_ns"].max(initial=0))
    return ReportedRun(
        run=run.number,
        start_ns=run.start_ns,
        end_ns=run.end_ns,
        unfinished=run.is_unfinished,
        being_recorded=run.is_being_recorded,
        command=first.command or first.name,
        job=first.job,
        hosts=sorted({process.host for process in run.processes}),
        ranks=len({process.rank for process in run.processes}),
        trace_id=first.trace_ids.get("trace_id"),
        group_trace_id=first.trace_ids.get("group_trace_id"),
        step_times=step_figures(periods),
        trend=trend(periods, *shown, TREND_CELLS),
        **asdict(describe_names([own.tables for own in members.values()], top)),
    )
