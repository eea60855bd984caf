"""The findings that take all the ranks of a job, and what they say of each rank's own."""

from collections.abc import Iterator, Mapping

from ..analysis.ranks.job_summary import TITLES, JobSummary
from ..analysis.ranks.waits import LEAST_RATIO
from ..analysis.stacks.lines import by_line
from ..model.frames import parsed_frame
from ..model.process import Process
from ..model.tally import OTHER
from ..model.text import duration_text, kernel_label
from ..model.verdict import Cause
from .finding import LEAST_LINE_SHARE, LEAST_USUAL_SHARE, Evidence, Finding, share_of

Members = Mapping[Process, Evidence]
EXPOSED = "exposed_communication"
# By rule, and by whether the time is the GPU's. `{other}` is the step with the other fix.
_REMEDIES = {
    ("straggler", False): "Give that rank the same work as the others, or move it to another host.",
    ("straggler", True): "Check that GPU's clock, cooling and other users with nvidia-smi -q, "
    "and that its inputs are no larger, or use another node.",
    ("stage_imbalance", False): "Cut that stage's extra work. Moving layers to the other stages "
    "instead would give a step of {other}.",
    ("stage_imbalance", True): "Move layers from that stage to the others. Removing its extra work "
    "altogether would give a step of {other}.",
    ("pipeline_bubble", False): "Split the batch into more microbatches, or interleave the stages.",
    ("uneven_work", False): "Take that work out of the step, or bound it. Sharing it evenly "
    "among the ranks instead would give a step of {other}.",
    ("uneven_work", True): "Balance the work of the ranks and microbatches, as by sorting or "
    "packing sequences. Cutting the largest batches down instead would give a step of {other}.",
    (
        "gc",
        False,
    ): "Call gc.disable(), and collect on all ranks in the same step, every few hundred.",
    ("slow_link", False): "Check the links between those ranks, as with nccl-tests and "
    "nvidia-smi topo -m, or use other nodes.",
    (
        "waiting_for_a_rank",
        False,
    ): "Share that work out among the ranks, or move it to the background.",
}
_OF_TRANSFERS = (
    "Overlap them with compute, send less (bf16, gradient accumulation), or check the links."
)


def with_job(found: list[Finding], job: JobSummary, members: Members) -> list[Finding]:
    """`found` are those of single processes, of this job and of others."""
    whole_ns, keys = max(own.whole_ns for own in members.values()), {own.key for own in members}
    of_job = list(_of_job(job, whole_ns))
    for finding in of_job:
        finding.rank, finding.share = finding.ranks[0], share_of(finding, whole_ns)
        finding.process = next((own.key for own in members if own.rank == finding.rank), None)
    # The others' collectives are exposed because they wait.
    explained = {EXPOSED, *(finding.rule for finding in of_job)} if of_job else set()
    kept = []
    for finding in found:
        if finding.process not in keys:
            kept.append(finding)
        elif finding.rule == EXPOSED and not of_job:
            kept += _waiting_for_a_rank(finding, job, members) or _transfers(finding, job, members)
        elif finding.rule not in explained:
            kept.append(_bounded(finding, of_job, whole_ns))
    return of_job + kept


def _of_job(job: JobSummary, whole_ns: int) -> Iterator[Finding]:
    replay, texts = job.replay, {late.rank: late.text for late in job.stragglers}
    for cause in (cause for cause in replay.causes if cause.rule in TITLES and cause.ranks):
        seen = texts.get(cause.ranks[0]) if cause.rule == "straggler" else ""
        evidence = "; ".join(filter(None, (seen, cause.evidence)))
        finding = Finding(
            *(cause.rule, TITLES[cause.rule], round(cause.share * whole_ns), evidence),
            remedy=_remedy(cause, replay.step_ns),
            within=kernel_label(cause.kernel),
            line=parsed_frame[cause.line].described if cause.line else None,
            ranks=list(cause.ranks),
        )
        # Nothing shows how much less efficient smaller microbatches would be.
        finding.predict(replay.step_ns, cause.share, replay.error, cause.rule == "pipeline_bubble")
        yield finding
    if not any(cause.rule == "straggler" for cause in replay.causes):
        for late in job.stragglers[:1]:
            saving_ns, remedy = round(late.share * whole_ns), _REMEDIES["straggler", False]
            yield Finding(
                "straggler", TITLES["straggler"], saving_ns, late.text, remedy, ranks=[*texts]
            )


def _remedy(cause: Cause, step_ns: int) -> str:
    remedy = _REMEDIES.get((cause.rule, cause.on_gpu)) or _REMEDIES[cause.rule, False]
    return remedy.format(other=duration_text(step_ns * (1 - (cause.other_share or 0))))


def _bounded(finding: Finding, of_job: list[Finding], whole_ns: int) -> Finding:
    """Once a late rank has caught up with the others, they set the pace."""
    for cause in of_job:
        is_late = cause.rule in ("straggler", "stage_imbalance") and finding.rank in cause.ranks
        if is_late and finding.saving_ns > cause.saving_ns:
            finding.saving_ns, finding.step_ns, finding.predicted_step_ns = (
                cause.saving_ns,
                None,
                None,
            )
            finding.share, finding.replay_error = share_of(finding, whole_ns), None
    return finding


def _owner(finding: Finding, members: Members) -> Process:
    return next(process for process in members if process.key == finding.process)


def _waiting_for_a_rank(finding: Finding, job: JobSummary, members: Members) -> list[Finding]:
    """Time in collectives that was spent waiting for one rank, too seldom for the sampled steps."""
    waited, owner = dict(job.waited_ns), _owner(finding, members)
    if owner.rank not in waited or (job.layout and job.layout.stages > 1):
        return []
    late, waited_ns = min(waited, key=waited.__getitem__), waited[owner.rank]
    # Waits beside compute cost nothing, so only what is exposed and no transfer counts.
    transfers_ns = round(job.replay.transfer_share * members[owner].whole_ns)
    saving_ns = min(waited_ns, finding.saving_ns - transfers_ns)
    if 2 * saving_ns < finding.saving_ns or LEAST_RATIO * waited[late] > waited_ns:
        return []
    rule = "waiting_for_a_rank"
    evidence = f"the other ranks waited up to {duration_text(saving_ns)} for rank {late}"
    found = Finding(rule, TITLES[rule], saving_ns, evidence, _REMEDIES[rule, False], rank=late)
    found.share = share_of(found, members[owner].whole_ns)
    if awaited := next((process for process in members if process.rank == late), None):
        own, other = (_line_times(members[process]) for process in (awaited, owner))
        line = max(own, key=lambda line: own[line] - other.get(line, 0), default="")
        if own.get(line, 0) - other.get(line, 0) >= LEAST_LINE_SHARE * saving_ns:
            found.line = parsed_frame[line].described
        found.process = awaited.key
    return [found]


def _line_times(own: Evidence) -> dict[str, int]:
    return by_line(own.table("lines")).without(OTHER).column()


def _transfers(finding: Finding, job: JobSummary, members: Members) -> list[Finding]:
    """Without the waiting, where that is known. Only then can the links be to blame."""
    own, replay, shares = members[_owner(finding, members)], job.replay, job.transfer_shares
    times = own.table("collectives").column() or dict.fromkeys(shares, 1)
    if not replay.no_verdict:
        finding.saving_ns = min(round(replay.transfer_share * own.whole_ns), finding.saving_ns)
    elif 2 * sum(times[name] for name in times.keys() & shares) > sum(times.values()):
        share = sum(shares.get(name, 1) * times[name] for name in times) / sum(times.values())
        finding.saving_ns = round(share * finding.saving_ns)
    else:
        return [finding]
    finding.evidence += f", of which {duration_text(finding.saving_ns)} was transfers and no wait"
    finding.remedy, finding.share = _OF_TRANSFERS, share_of(finding, own.whole_ns)
    return [finding] if finding.share >= LEAST_USUAL_SHARE else []
