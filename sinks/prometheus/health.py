"""The metrics of the agent itself, and of its jobs as wholes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice

from ...stream.analysis.ranks.job_summary import JobSummary
from ...stream.analysis.time.idle import UNOBSERVED
from ...stream.config.trace_ids import TraceIds
from ...stream.model.kinds import Kind
from ...stream.model.text import short_label
from ...stream.model.verdict import OF_NO_RANK
from ...stream.recording.goodput import goodput_of
from ...stream.runtime.status import Status
from .exposition import label_text, samples, single

_MOST_STUCK, _MOST_CAUSES, _MOST_JOBS = 16, 32, 4


def _by_reason(values: Mapping[tuple[str, str], float]) -> Iterator[tuple[str, float]]:
    for (stage, reason), value in values.items():
        yield label_text(reason=reason, stage=stage), value


def agent_metrics(
    status: Status, is_paused: bool, ids: TraceIds, counts: Counter[str]
) -> Iterator[str]:
    kinds = ((label_text(kind=kind.label), counts[kind.label]) for kind in Kind)
    yield from samples("activities_total", "Activities by kind.", kinds)
    # At zero from the start, so that `increase` sees the first drop.
    dropped = {(outlet.stage, "queue_full"): 0 for outlet in status.outlets}
    dropped |= {("collector", "backlog_full"): 0, ("cupti", "no_buffer_space"): 0}
    dropped |= status.ledger.counts()
    yield from samples("dropped_total", "Activities not delivered.", _by_reason(dropped))
    for name, help_text, by_stage in zip(
        ("left_out_activities_total", "recalled_activities_total"),
        ("Activities that files left out, by plan.", "Those of them that were written after all."),
        status.ledger.thinning(),
        strict=True,
    ):
        stages = dict.fromkeys(("trace_file", "store", *by_stage))
        yield from samples(name, help_text, ((label_text(stage=at), by_stage[at]) for at in stages))
    losses = status.ledger.uncounted().items()
    times = {("agent", "died"): 0} | {why: loss.times for why, loss in losses}
    yield from samples("uncounted_losses_total", "Losses of unknown size.", _by_reason(times))
    for end in ("start", "end"):
        seconds = {why: getattr(loss.latest, f"{end}_ns") / 1e9 for why, loss in losses}
        name = f"uncounted_loss_{end}_timestamp_seconds"
        yield from samples(name, f"The {end} of the latest one's period.", _by_reason(seconds))
    unlinked, unobserved = counts["unlinked"], counts[UNOBSERVED]
    work = counts["linked"] + unlinked + unobserved
    yield single("gpu_activities_total", "Kernels, copies and fills.", work)
    yield single("unlinked_gpu_activities_total", "Those of them with no op.", unlinked)
    yield single("unobserved_gpu_activities_total", "Those whose op was not observed.", unobserved)
    lag_s = status.lag_s
    yield single("lag_seconds", "How far the agent is behind its most delayed process.", lag_s)
    yield single("processes", "Processes that are connected.", len(status.lags_ns))
    workers = status.workers
    yield single("workers", "Child processes that link and analyse for the agent.", workers.count)
    yield single("worker_cpu_seconds_total", "Their CPU time.", workers.cpu_s)
    yield single("worker_resident_memory_bytes", "Their memory.", workers.resident_bytes)
    yield single("paused", "1 while collection is paused.", int(is_paused))
    for name, help_text, field in (
        ("queued_activities", "Activities that wait for a sink.", "queued"),
        ("produced_activities_total", "Activities offered to a sink.", "produced"),
        ("delivered_activities_total", "Activities that a sink has taken.", "delivered"),
    ):
        own = ((label_text(stage=sink.stage), getattr(sink, field)) for sink in status.outlets)
        yield from samples(name, help_text, own)
    if status.budget:
        yield single("budget_ratio", "The budget; 0.01 is 1%.", status.budget)
    if uploads := status.uploads:
        waiting, lost = uploads.waiting_files, uploads.lost_files
        yield single("uploaded_bytes_total", "Bytes copied to the bucket.", uploads.sent_bytes)
        yield single("upload_waiting_files", "Files that the bucket lacks a part of.", waiting)
        yield single("upload_failures_total", "Tries that failed.", uploads.failures)
        yield single("upload_lost_files_total", "Files that the quota took first.", lost)
    info = label_text(**ids.ids(), simulated=str(status.simulated).lower())
    yield from samples("session_info", "The session's identity.", [(info, 1)])


def _replay_metrics(jobs: Mapping[str, JobSummary]) -> Iterator[str]:
    ratios = (
        (label_text(group=group), job.imbalance) for group, job in jobs.items() if job.imbalance
    )
    help_text = "The job's step time over that with all work even; only while there is a verdict."
    yield from samples("imbalance_ratio", help_text, islice(ratios, _MOST_CAUSES))
    savings = {
        label_text(
            group=group,
            rank=min(cause.ranks) if cause.rule not in OF_NO_RANK else "",
            rule=cause.rule,
        ): cause.share
        for group, job in jobs.items()
        for cause in job.replay.causes
    }
    largest = sorted(savings.items(), key=lambda sample: -sample[1])[:_MOST_CAUSES]
    help_text = "The share of a step that fixing this cause would save; only while it is found."
    yield from samples("cause_saving_ratio", help_text, largest)


def _goodput_metrics(status: Status, ids: TraceIds) -> Iterator[str]:
    """Gauges, since a restart turns productive steps into steps done twice."""
    total = goodput_of(status.recording, most_jobs=_MOST_JOBS)
    jobs = {job.job or ids.group_trace_id: job for job in total.jobs} if total else {}
    times = (
        (label_text(group=group, part=part), time_ns / 1e9)
        for group, job in jobs.items()
        for part, time_ns in ({"productive": job.productive_ns} | job.lost_ns).items()
    )
    yield from samples("goodput_seconds", "The job's wall time across restarts, by part.", times)
    for name, help_text, field in (
        ("gpu_hours", "Its wall time, times its GPUs.", "gpu_hours"),
        ("repeated_steps", "Steps that it is assumed to have done twice.", "repeated_steps"),
        ("restarts", "Its restarts.", "restarts"),
        (
            "best_checkpoint_steps",
            "The interval that loses least.",
            "best_checkpoint_interval_steps",
        ),
    ):
        values = ((label_text(group=group), getattr(job, field)) for group, job in jobs.items())
        known = (own for own in values if own[1] is not None)
        yield from samples(f"goodput_{name}", help_text, known)


def job_metrics(status: Status, ids: TraceIds, most_ranks: int) -> Iterator[str]:
    jobs = {key or ids.group_trace_id: job for key, job in status.answers.jobs.items()}
    waits = (
        (label_text(group=group, rank=rank), own.waited_ns / 1e9)
        for group, job in reversed(jobs.items())
        for rank, own in job.ranks.items()
        if job.matched or not job.replay.steps  # or else its waits are not known
    )
    help_text = "Time in collectives beyond that of the last rank to arrive."
    yield from samples("collective_wait_seconds_total", help_text, islice(waits, most_ranks))

    matched, shares = {}, {}
    for group, job in jobs.items():
        matched[label_text(group=group, matching="sequence")] = job.matched - job.inferred
        matched[label_text(group=group, matching="inferred")] = job.inferred
        for late in job.stragglers if job.living or not status.is_streaming else ():
            matching = "inferred" if late.inferred else "sequence"
            shares[label_text(group=group, matching=matching, rank=late.rank)] = late.share
    help_text = "Collectives found on all their ranks."
    yield from samples("matched_collectives_total", help_text, matched.items())
    help_text = (
        "The share of time that the others wait for this rank; only while it is a straggler."
    )
    yield from samples("straggler_wait_ratio", help_text, shares.items())

    judged = {
        group: job.summary(group)
        for group, job in jobs.items()
        if job.living or not status.is_streaming
    }
    yield from _replay_metrics(judged)
    yield from _goodput_metrics(status, ids)

    slowed = {
        label_text(group=process.job or ids.group_trace_id, rank=process.rank): ratio
        for process, ratio in status.answers.slowdown_ratios()
    }
    help_text = "How many times as long as usual its steps take; only during a slowdown."
    yield from samples("slowdown_ratio", help_text, islice(slowed.items(), most_ranks))

    stuck = {}
    for hung in status.answers.stuck()[:_MOST_STUCK]:
        line = short_label(frame.label) if (frame := status.answers.ranks.line(hung)) else ""
        stuck[label_text(group=hung.job or ids.group_trace_id, line=line, rank=hung.rank)] = 1
    help_text = "1 for a rank that a hang is put down to, with the line of code that it is at."
    yield from samples("stuck_rank", help_text, stuck.items())
