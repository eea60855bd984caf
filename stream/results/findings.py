"""What to fix first. Each rule is a function from one device's sums to a finding, or to None."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from ..analysis.ranks.job_summary import JobSummary
from ..analysis.stacks.lines import heaviest_line
from ..analysis.time.step_replay import MEASURED, UNCHANGED
from ..analysis.time.symptoms import TINY_KERNEL_NS
from ..model.digest import Tables, merge_tables
from ..model.extent import CPU
from ..model.frames import parsed_frame
from ..model.process import Process
from ..model.tally import COUNT, NS, OTHER, Tally
from ..model.text import duration_text, ranks_text, short_label
from ..model.verdict import GOOD_FIT
from .finding import LEAST_LINE_SHARE, LEAST_USUAL_SHARE, Evidence, Finding, share_of
from .job_findings import with_job
from .loader_advice import Advice, loader_advice

MOST_FINDINGS = 5
_LEAST_SHARE = 0.05
_OF_WAITS = "exposed_communication", "waiting_for_a_rank"
_LEAST_POWER_CAP_SHARE = 1 / 3  # a GPU under full load runs somewhat below its highest clock


@dataclass
class SymptomRule:
    """Finds a symptom that takes much of the time. Its `evidence` is a template."""

    symptom: str
    title: str
    evidence: str
    remedy: str | Callable[[Evidence, int], Advice]  # a function also gets the time that was lost
    least_share: float = _LEAST_SHARE
    rule: str = ""  # if it is not named after its symptom

    def __call__(self, own: Evidence) -> Finding | None:
        places = _under(own.table("symptoms"), f"{self.symptom}:")
        count, time_ns = places.values.sum(axis=0).tolist()
        if not time_ns:
            return None
        in_workers = heaviest_line(own.table("worker_lines", CPU))[0]
        workers = f", while the workers were mostly in {parsed_frame[in_workers].in_words}"
        evidence = self.evidence.format(
            idler="the main thread" if own.device == CPU else "the GPU",
            time=duration_text(time_ns),
            count=count,
            workers=workers if in_workers else "",
        )
        seen, remedy = (
            ("", self.remedy) if isinstance(self.remedy, str) else self.remedy(own, time_ns)
        )
        finding = Finding(self.rule or self.symptom, self.title, time_ns, evidence, remedy)
        _predict(finding, own)
        if finding.saving_ns > 2 * time_ns:
            finding.evidence += ", and the host could not run ahead meanwhile"
        finding.evidence += f"; {seen}" * bool(seen)
        if finding.saving_ns < self.least_share * own.whole_ns:
            return None
        if self.symptom == "exposed_communication":
            places = own.table("collectives").without(OTHER)
        finding.within = short_label(places.heaviest(1).names[0]) if places.names else ""
        lines = _under(own.table("symptom_lines", CPU), f"{self.symptom}\n")
        line, line_ns = heaviest_line(lines)
        if line and line_ns >= LEAST_LINE_SHARE * lines.values[:, NS].sum():
            finding.line = parsed_frame[line].described
        return finding


def _predict(finding: Finding, own: Evidence) -> None:
    """From the replays of whole steps, if those are most of the time and fit."""
    replays = own.table("replays", CPU)
    times, steps = replays.column(), replays.column(COUNT).get(MEASURED)
    if not steps or finding.rule not in times or 2 * times[MEASURED] < own.whole_ns:
        return
    error = abs(times[UNCHANGED] / max(times[MEASURED], 1) - 1)
    share = min(times[finding.rule] / max(times[UNCHANGED], 1), 1)
    if error <= GOOD_FIT:
        finding.saving_ns = round(share * max(own.whole_ns, times[MEASURED]))
    else:
        share = min(finding.saving_ns / own.whole_ns, 1)
    finding.predict(times[MEASURED] // steps, share, error)


def _under(table: Tally, prefix: str) -> Tally:
    rows = [at for at, name in enumerate(table.names) if name.startswith(prefix)]
    return table.take(rows).renamed(lambda name: name.removeprefix(prefix))


def throttling(own: Evidence) -> Finding | None:
    if not (reasons := own.table("throttling")).names:
        return None
    readings, reason = int(reasons.values[:, COUNT].sum()), reasons.heaviest(1).names[0]
    slower = int(reasons.values[:, NS].sum()) / max(readings * 10**9, 1)
    saving_ns = round(slower * own.table("split").column().get("compute", 0))
    is_usual = reason == "power cap" and slower < _LEAST_POWER_CAP_SHARE
    if is_usual or not saving_ns or saving_ns < _LEAST_SHARE * own.whole_ns:
        return None
    evidence = (
        f"the clock was {slower:.0%} below its highest, over {readings:,} readings ({reason})"
    )
    remedy = "Check this GPU's cooling and power limit with nvidia-smi -q, or use another node."
    return Finding("throttling", "A throttled GPU", saving_ns, evidence, remedy)


RULES: tuple[Callable[[Evidence], Finding | None], ...] = (
    SymptomRule(
        "data_loading",
        "Waiting for data",
        "{idler} waited {time} for the next batch{workers}",
        loader_advice,
    ),
    SymptomRule(
        "sync",
        "Syncs with the GPU",
        "the host waited for the GPU {count:,} times, which then idled for {time}",
        "Keep values on the GPU. Call .item(), .cpu() or print() on them only every few steps.",
    ),
    SymptomRule(
        "launch_bound",
        "Tiny kernels, bound by their launches",
        "the GPU waited {time} for the next launch, after {count:,} pieces of work "
        f"of under {TINY_KERNEL_NS // 1000} us",
        "Use torch.compile, CUDA graphs, a fused optimizer or a larger batch.",
        LEAST_USUAL_SHARE,
    ),
    SymptomRule(
        "pageable_copies",
        "Copies from pageable memory",
        "copies to or from pageable memory took {time} in which no kernel ran",
        "Pin the memory, as with pin_memory=True, and copy with non_blocking=True.",
    ),
    SymptomRule(
        "exposed_communication",
        "Exposed communication",
        "collectives ran for {time} with no compute beside them",
        "This may be a wait for other ranks, which shows only with all of them. If it is not, "
        "overlap them with compute, or send less (bf16, gradient accumulation).",
        LEAST_USUAL_SHARE,
    ),
    SymptomRule(
        "gc",
        "Garbage collection",
        "{idler} waited {time} for Python's garbage collector",
        "Call gc.freeze() after set-up, or gc.disable() and collect every few hundred steps.",
    ),
    SymptomRule(
        "compilation",
        "Recompilation",
        "{idler} waited {time} for torch.compile after start-up",
        "See why with TORCH_LOGS=recompiles, then pad the shapes or mark them as dynamic.",
        rule="recompilation",
    ),
    throttling,
)


def _devices(processes: Mapping[Process, Tables]) -> Iterator[tuple[Process, Evidence]]:
    """A process that was profiled in several cycles is judged once."""
    cycles: dict[tuple[str, str, int, int], list[Process]] = {}
    for process in processes:
        key = process.host, process.job, process.rank, process.pid
        cycles.setdefault(key, []).append(process)
    for first, *later in cycles.values():
        tables = merge_tables(processes[cycle] for cycle in (first, *later))
        devices = sorted(device for table, device in tables if table == "symptoms")
        gpus = [device for device in devices if device != CPU]
        for device in gpus or ([] if first.helper else devices):
            yield first, Evidence(tables, device)


def findings_of(
    processes: Mapping[Process, Tables], jobs: Iterable[JobSummary] = (), stopped_ns: int = 0
) -> list[Finding]:
    """Each rule's worst case, the largest saving first. `stopped_ns` went to hangs and crashes."""
    devices, found = [*_devices(processes)], []
    for process, own in devices:
        for finding in filter(None, (rule(own) for rule in RULES)):
            finding.process, finding.rank = process.key, process.rank
            finding.device = None if own.device == CPU else own.device
            finding.share = share_of(finding, own.whole_ns)
            finding.at_most |= (process.world_size or 0) > 1  # another rank may set the pace
            found.append(finding)
    for job in jobs:
        if members := {key: own for key, own in devices if key.job == job.job and own.whole_ns}:
            found = with_job(found, job, members)
    # The victims of those wait in collectives, which is no reason to send less or to blame one.
    found = [own for own in found if own.rule not in _OF_WAITS or own.saving_ns > 2 * stopped_ns]
    by_rule: dict[str, list[Finding]] = {}
    for finding in sorted(found, key=lambda finding: -finding.saving_ns):
        by_rule.setdefault(finding.rule, []).append(finding)
    return [_worst(cases, len(devices) > 1) for cases in by_rule.values()][:MOST_FINDINGS]


def _worst(cases: list[Finding], names_rank: bool) -> Finding:
    worst, is_of_job = cases[0], bool(cases[0].ranks)
    worst.ranks = sorted(worst.ranks or {case.rank for case in cases})
    places = [worst.line.label] if worst.line else []
    if worst.within:
        places.append(f"in {worst.within}")
    if is_of_job:
        places.append(ranks_text(worst.ranks))
    elif names_rank or not places:
        gpu = "" if worst.device is None else f", GPU {worst.device}"
        others = f" (the worst of {len(worst.ranks):,} ranks)" if len(worst.ranks) > 1 else ""
        places.append(f"rank {worst.rank}{gpu}{others}")
    worst.place, worst.gain = ", ".join(places), worst.gain_in_words()
    return worst
