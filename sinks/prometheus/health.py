"""The metrics of the agent itself, and of its jobs as wholes."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ...stream.analysis.time.idle import UNOBSERVED
from ...stream.config.trace_ids import TraceIds
from ...stream.model.kinds import Kind
from ...stream.model.losses import Ledger
from ...stream.model.text import short_label
from ...stream.runtime.status import Status
from .exposition import PREFIX, label_value

Values = Iterable[tuple[Sequence[object], float]]
_MOST_STUCK = 16


def _family(name: str, help_text: str, labels: Sequence[str], values: Values) -> Metric:
    family_type = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = family_type(PREFIX + name, help_text, labels=labels)
    for own, value in values:
        family.add_metric([label_value(str(label)) for label in own], value)
    return family


class Health(Collector):
    """A snapshot, which any thread can render."""

    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterator[Metric]:
        yield from self._families
        yield from ProcessCollector(namespace="kinestream", registry=None).collect()


def agent_metrics(
    status: Status, is_paused: bool, ids: TraceIds, counts: Counter[str]
) -> Iterator[Metric]:
    kinds = (([kind.label], counts[kind.label]) for kind in Kind)
    yield _family("activities_total", "Activities by kind.", ["kind"], kinds)
    # At zero from the start, so that `increase` sees the first drop.
    dropped = {(outlet.stage, "queue_full"): 0 for outlet in status.outlets}
    dropped |= {("collector", "backlog_full"): 0, ("cupti", "no_buffer_space"): 0}
    dropped |= status.ledger.counts()
    yield _family(
        "dropped_total", "Activities not delivered.", ["stage", "reason"], dropped.items()
    )
    yield from _uncounted_losses(status.ledger)
    work = counts["linked"] + counts["unlinked"] + counts[UNOBSERVED]
    for name, help_text, value in (
        ("gpu_activities_total", "Kernels, copies and fills.", work),
        ("unlinked_gpu_activities_total", "Those of them with no op.", counts["unlinked"]),
        ("unobserved_gpu_activities_total", "Those whose op was not observed.", counts[UNOBSERVED]),
        ("lag_seconds", "How far the agent is behind its most delayed process.", status.lag_s),
        ("processes", "Processes that are connected.", len(status.lags_ns)),
        ("paused", "1 while collection is paused.", is_paused),
    ):
        yield _family(name, help_text, [], [([], value)])
    for name, help_text, field in (
        ("queued_activities", "Activities that wait for a sink.", "queued"),
        ("produced_activities_total", "Activities offered to a sink.", "produced"),
        ("delivered_activities_total", "Activities that a sink has taken.", "delivered"),
    ):
        own = (([outlet.stage], getattr(outlet, field)) for outlet in status.outlets)
        yield _family(name, help_text, ["stage"], own)
    if status.budget:
        yield _family("budget_ratio", "The budget; 0.01 is 1%.", [], [([], status.budget)])
    if uploads := status.uploads:
        for name, help_text, value in (
            ("uploaded_bytes_total", "Bytes copied to the bucket.", uploads.sent_bytes),
            (
                "upload_waiting_files",
                "Files that the bucket lacks a part of.",
                uploads.waiting_files,
            ),
            ("upload_failures_total", "Tries that failed.", uploads.failures),
            ("upload_lost_files_total", "Files that the quota took first.", uploads.lost_files),
        ):
            yield _family(name, help_text, [], [([], value)])
    info = ids.ids() | {"simulated": str(status.simulated).lower()}
    yield _family("session_info", "The session's identity.", list(info), [(list(info.values()), 1)])


def _uncounted_losses(ledger: Ledger) -> Iterator[Metric]:
    labels, losses = ["stage", "reason"], ledger.uncounted().items()
    times = {("agent", "died"): 0} | {why: loss.times for why, loss in losses}
    yield _family("uncounted_losses_total", "Losses of unknown size.", labels, times.items())
    for end in ("start", "end"):
        yield _family(
            f"uncounted_loss_{end}_timestamp_seconds",
            f"The {end} of the latest one's period.",
            labels,
            ((why, getattr(loss.latest, f"{end}_ns") / 1e9) for why, loss in losses),
        )


def job_metrics(status: Status, ids: TraceIds, most_ranks: int) -> Iterator[Metric]:
    jobs = {key or ids.group_trace_id: job for key, job in status.answers.jobs.items()}
    waits = (
        ((key, rank), own.waited_ns / 1e9)
        for key, job in reversed(jobs.items())
        for rank, own in job.ranks.items()
    )
    yield _family(
        "collective_wait_seconds_total",
        "Time in collectives beyond that of the last rank to arrive.",
        ["group", "rank"],
        itertools.islice(waits, most_ranks),
    )
    yield _family(
        "matched_collectives_total",
        "Collectives found on all their ranks.",
        ["group", "matching"],
        (
            ((key, matching), count)
            for key, job in jobs.items()
            for matching, count in (
                ("sequence", job.matched - job.inferred),
                ("inferred", job.inferred),
            )
        ),
    )
    yield _family(
        "straggler_wait_ratio",
        "The share of time that the others wait for this rank; only while it is a straggler.",
        ["group", "rank", "matching"],
        (
            ((key, found.rank, "inferred" if found.inferred else "sequence"), found.share)
            for key, job in jobs.items()
            for found in job.stragglers
            if job.living or not status.is_streaming
        ),
    )
    slowed = {
        (process.job or ids.group_trace_id, process.rank): ratio
        for process, ratio in status.answers.slowdown_ratios()
    }
    yield _family(
        "slowdown_ratio",
        "How many times as long as usual its steps take; only during a slowdown.",
        ["group", "rank"],
        itertools.islice(slowed.items(), most_ranks),
    )
    stuck = {
        (hung.job or ids.group_trace_id, hung.rank, short_label(line.label) if line else ""): 1
        for hung in status.answers.stuck()[:_MOST_STUCK]
        for line in [status.answers.ranks.line(hung)]
    }
    yield _family(
        "stuck_rank",
        "1 for a rank that a hang is put down to, with the line of code that it is at.",
        ["group", "rank", "line"],
        stuck.items(),
    )
