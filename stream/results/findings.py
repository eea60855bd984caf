"""What to fix first. Each rule is a function from one device's sums to a finding, or to None."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from msgspec import UNSET, Struct, UnsetType, field

from ..analysis.ranks.stragglers import LEAST_RATIO, JobSummary, Straggler
from ..analysis.stacks.lines import by_line, heaviest_line
from ..analysis.time.symptoms import TINY_KERNEL_NS, WHOLE
from ..model.digest import Tables, merge_tables
from ..model.extent import CPU
from ..model.frames import PythonFrame, parsed_frame
from ..model.process import Process
from ..model.tally import COUNT, NS, OTHER, Tally
from ..model.text import duration_text, short_label
from .describe import NO_NAMES

MOST_FINDINGS = 5
_LEAST_SHARE = 0.05
_LEAST_USUAL_SHARE = 0.1  # of what every job has some of
_LEAST_POWER_CAP_SHARE = 1 / 3  # a GPU under full load runs somewhat below its highest clock
_LEAST_LINE_SHARE = 0.2  # of a symptom, for a line to be its place


class Finding(Struct):
    rule: str
    title: str
    saving_ns: int  # at most
    evidence: str
    remedy: str
    within: str = ""  # an op, an annotation or a collective
    line: PythonFrame | None = None
    # A rule leaves the rest to `findings_of`.
    share: float = 0
    place: str = ""
    process: int | None = None  # its key; None for a straggler that is not among the processes
    rank: int = 0
    ranks: list[int] = field(default_factory=list)  # all that it was found on
    device: int | None = None
    run: int | UnsetType = UNSET


@dataclass
class Evidence:
    """One device's tables without start-up. With no GPU, those of the main thread."""

    tables: Tables
    device: int

    def table(self, name: str, device: int | None = None) -> Tally:
        return self.tables.get((name, self.device if device is None else device), NO_NAMES)

    @property
    def whole_ns(self) -> int:
        return self.table("symptoms").column().get(WHOLE, 0)


@dataclass
class SymptomRule:
    """Finds a symptom that takes much of the time. Its `evidence` is a template."""

    symptom: str
    title: str
    evidence: str
    remedy: str
    least_share: float = _LEAST_SHARE
    rule: str = ""  # if it is not named after its symptom

    def __call__(self, own: Evidence) -> Finding | None:
        places = _under(own.table("symptoms"), f"{self.symptom}:")
        count, time_ns = places.values.sum(axis=0).tolist()
        if not time_ns or time_ns < self.least_share * own.whole_ns:
            return None
        in_workers = heaviest_line(own.table("worker_lines", CPU))[0]
        workers = f", while the workers were mostly in {parsed_frame[in_workers].in_words}"
        evidence = self.evidence.format(
            idler="the main thread" if own.device == CPU else "the GPU",
            time=duration_text(time_ns),
            count=count,
            workers=workers if in_workers else "",
        )
        finding = Finding(self.rule or self.symptom, self.title, time_ns, evidence, self.remedy)
        if self.symptom == "exposed_communication":
            places = own.table("collectives").without(OTHER)
        finding.within = short_label(places.heaviest(1).names[0]) if places.names else ""
        lines = _under(own.table("symptom_lines", CPU), f"{self.symptom}\n")
        line, line_ns = heaviest_line(lines)
        if line and line_ns >= _LEAST_LINE_SHARE * lines.values[:, NS].sum():
            finding.line = parsed_frame[line].described
        return finding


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


def straggler(late: Straggler, ranks: Iterable[Process], whole_ns: int) -> Finding:
    remedy = "Give that rank the same work as the others, or move it to another host."
    finding = Finding("straggler", "A straggler", round(late.share * whole_ns), late.text, remedy)
    finding.process = next((process.key for process in ranks if process.rank == late.rank), None)
    finding.rank, finding.share = late.rank, _share(finding, whole_ns)
    return finding


def _for_whom(finding: Finding, job: JobSummary, members: dict[Process, Evidence]) -> Finding:
    """Time in collectives that was spent waiting for one rank is no fault of the links."""
    waited = dict(job.waited_ns)
    owner = next((process for process in members if process.key == finding.process), None)
    if finding.rule != "exposed_communication" or not owner or owner.rank not in waited:
        return finding
    late, waited_ns = min(waited, key=waited.__getitem__), waited[owner.rank]
    if 2 * waited_ns < finding.saving_ns or LEAST_RATIO * waited[late] > waited_ns:
        return finding
    saving_ns = min(waited_ns, finding.saving_ns)
    evidence = f"the other ranks waited up to {duration_text(saving_ns)} for rank {late}"
    remedy = "Share that work out among the ranks, or move it to the background."
    found = Finding("waiting_for_a_rank", "Waiting for one rank", saving_ns, evidence, remedy)
    found.rank, found.share = late, _share(found, members[owner].whole_ns)
    if awaited := next((process for process in members if process.rank == late), None):
        own, other = (_line_times(members[process]) for process in (awaited, owner))
        line = max(own, key=lambda line: own[line] - other.get(line, 0), default="")
        if own.get(line, 0) - other.get(line, 0) >= _LEAST_LINE_SHARE * saving_ns:
            found.line = parsed_frame[line].described
        found.process = awaited.key
    return found


def _line_times(own: Evidence) -> dict[str, int]:
    return by_line(own.table("lines")).without(OTHER).column()


RULES: tuple[Callable[[Evidence], Finding | None], ...] = (
    SymptomRule(
        "data_loading",
        "Waiting for data",
        "{idler} waited {time} for the next batch{workers}",
        "Give the DataLoader more workers, or prepare each sample ahead of time.",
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
        _LEAST_USUAL_SHARE,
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
        "Overlap them with compute, send less (bf16, gradient accumulation), or check the links.",
        _LEAST_USUAL_SHARE,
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
    processes: Mapping[Process, Tables], jobs: Iterable[JobSummary] = ()
) -> list[Finding]:
    """Each rule's worst case, the largest saving first."""
    devices, found = [*_devices(processes)], []
    for process, own in devices:
        for finding in filter(None, (rule(own) for rule in RULES)):
            finding.process, finding.rank = process.key, process.rank
            finding.device = None if own.device == CPU else own.device
            finding.share = _share(finding, own.whole_ns)
            found.append(finding)
    for job in jobs:
        members = {process: own for process, own in devices if process.job == job.job}
        whole_ns = max((own.whole_ns for own in members.values()), default=0)
        if whole_ns and job.stragglers:
            # The others' collectives are exposed because they wait for it.
            explained = {("exposed_communication", process.key) for process in members}
            found = [case for case in found if (case.rule, case.process) not in explained]
            found += (straggler(late, members, whole_ns) for late in job.stragglers)
        elif whole_ns:
            found = [_for_whom(case, job, members) for case in found]
    by_rule: dict[str, list[Finding]] = {}
    for finding in sorted(found, key=lambda finding: -finding.saving_ns):
        by_rule.setdefault(finding.rule, []).append(finding)
    return [_worst(cases, len(devices) > 1) for cases in by_rule.values()][:MOST_FINDINGS]


def _share(finding: Finding, whole_ns: int) -> float:
    return round(min(finding.saving_ns / max(whole_ns, 1), 1), 4)


def _worst(cases: list[Finding], names_rank: bool) -> Finding:
    worst = cases[0]
    worst.ranks = sorted({case.rank for case in cases})
    places = [worst.line.label] if worst.line else []
    if worst.within:
        places.append(f"in {worst.within}")
    if names_rank or not places:
        gpu = "" if worst.device is None else f", GPU {worst.device}"
        others = f" (the worst of {len(worst.ranks):,} ranks)" if len(worst.ranks) > 1 else ""
        places.append(f"rank {worst.rank}{gpu}{others}")
    worst.place = ", ".join(places)
    return worst
