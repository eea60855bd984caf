"""The answers as tables for a terminal. Names stay text: no markup, and no control characters."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from ..stream.analysis.incidents.policy import policy_of
from ..stream.analysis.ranks.job_summary import JobSummary
from ..stream.analysis.tables.declarations import ESTIMATES, LISTED
from ..stream.analysis.time.idle import CAUSES
from ..stream.config.times import instant_text
from ..stream.model.digest import NO_STEPS, PHASES
from ..stream.model.incident import ReportedIncident
from ..stream.model.text import duration_text, printable, runs_text, short_label
from ..stream.model.verdict import Layout
from ..stream.results.finding import Finding
from ..stream.results.records import (
    DeviceTimes,
    IdleCause,
    Line,
    NameRow,
    NameTables,
    ProcessTimes,
    SpanRow,
)
from ..stream.results.stacks import RankGroup

Processes = dict[str, ProcessTimes]  # by the names that `named` gives them
_NOTABLE_STARTUP_NS = 100_000_000
_PARTS = {
    "busy": "Busy",
    "idle": "Idle",
    "compute": "Compute",
    "communication": "Comm",
    "exposed_communication": "Exposed",
    "copy": "Copies",
}


def open_console() -> Console:
    console = Console(highlight=False)
    return console if console.is_terminal else Console(highlight=False, width=160)


def line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], names: int = 1
) -> Iterator[Table]:
    """A table, unless it has no rows. The first `names` columns are text, and the rest numbers."""
    made = Table(box=None, pad_edge=False, header_style="bold")
    for at, heading in enumerate(headings):
        if at < names:
            made.add_column(line(heading), overflow="fold")
        else:
            made.add_column(line(heading), justify="right", no_wrap=True)
    for row in rows:
        made.add_row(*map(line, row))
    if made.row_count:
        yield made


def _owners_table(
    headings: list[str], times: Mapping[str, Sequence[IdleCause | Line]], most_of_several: int
) -> Iterator[Table]:
    """Each owner's times, with its name before the first. Several owners get only a few each."""
    rows = []
    for owner, shown in times.items():
        for at, row in enumerate(shown if len(times) == 1 else shown[:most_of_several]):
            inner = [row.innermost.label if row.innermost else ""] if isinstance(row, Line) else []
            rows.append(["" if at else owner, row.label, *inner, duration_text(row.total_ns)])
    return table(headings, rows, names=len(headings) - 1)


def share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else "-"


def estimate_lines(*coverages: float | None) -> Iterator[Text]:
    """A line that says so, if any of these is the coverage of an estimate."""
    if any(coverage is not None for coverage in coverages):
        shares = " and ".join(share(1 if own is None else own, 1) for own in coverages)
        yield line(f"Times by op are estimates: ops were observed in {shares} of the time.", "bold")


def late_stack_lines(processes: Iterable[ProcessTimes]) -> Iterator[Text]:
    """A line that says so, if times by line are for another stretch than the rest."""
    apart = [process.lines_ns for process in processes if process.lines_ns]
    if lengths := sorted(end_ns - start_ns for start_ns, end_ns in apart):
        about = " to ".join(dict.fromkeys(f"{ns / 1e9:.0f}" for ns in (lengths[0], lengths[-1])))
        yield line(f"Stacks come late, so times by line are for the latest {about} s of them.")


def heading_of(table: str, is_sampled: bool) -> str:
    return LISTED[table].heading + (" (estimate)" if is_sampled and table in ESTIMATES else "")


def who(process: ProcessTimes | ReportedIncident, job: str = "") -> str:
    return f"{short_label(job)}{': ' if job else ''}rank {process.rank}, pid {process.pid}"


def named(processes: Sequence[ProcessTimes], with_jobs: bool = False) -> Processes:
    """Each under a name of its own: hosts can share a pid, and a profiler's cycles share all."""
    keys = [(who(process, process.job if with_jobs else ""), process.host) for process in processes]
    alike, cycles, seen = Counter(name for name, _ in keys), Counter(keys), Counter[object]()
    found = {}
    for key, process in zip(keys, processes, strict=True):
        name, host = key
        seen[key] += 1
        name += f" on {short_label(host)}" if alike[name] > cycles[key] else ""
        name += f", cycle {seen[key]}" if cycles[key] > 1 else ""
        found[name] = process
    return found


def _devices(processes: Processes) -> dict[str, DeviceTimes]:
    return {
        f"{name}, GPU {device.device}": device
        for name, process in processes.items()
        for device in process.devices
    }


def has_kernels(processes: Processes) -> bool:
    return any(device.classes for device in _devices(processes).values())


def finding_lines(findings: list[Finding], names_run: bool = False) -> Iterator[RenderableType]:
    for number, finding in enumerate(findings, 1):
        run = f", run {finding.run}" if names_run else ""
        yield Group(
            line(f"{number}. {finding.title}: {finding.gain}", "bold yellow"),
            line(f"   Seen:  {finding.evidence}"),
            line(f"   Where: {finding.place}{run}"),
            line(f"   Fix:   {finding.remedy}"),
        )


def time_tables(processes: Processes, most_causes: int, most_lines: int) -> Iterator[Table]:
    """Where the time of each GPU went, or with none that of the main thread."""
    devices = _devices(processes)
    is_sampled = any(process.op_coverage is not None for process in processes.values())
    estimate = " (estimate)" if is_sampled else ""
    yield from _split_table(devices)
    if causes := [key for key in CAUSES if any(gpu.idle_ns.get(key) for gpu in devices.values())]:
        shares = (
            [name, *(share(gpu.idle_ns.get(key, 0), gpu.split_ns["idle"]) for key in causes)]
            for name, gpu in devices.items()
        )
        yield from table([f"Why idle{estimate}", *(CAUSES[key].heading for key in causes)], shares)
    spans = {name: [cause for cause in gpu.idle if cause.name] for name, gpu in devices.items()}
    yield from _owners_table([f"Idle during{estimate}", "", "Time"], spans, 1)
    threads = {
        name: [] if own.devices else own.main_thread[:most_causes]
        for name, own in processes.items()
    }
    yield from _owners_table([f"Main thread, with no GPU{estimate}", "", "Time"], threads, 3)
    for heading, owners in {
        "Idle by line of code": {name: gpu.lines for name, gpu in devices.items()},
        "Main thread by line of code": {name: own.lines for name, own in processes.items()},
        "Waiting for data, in workers": {name: own.worker_lines for name, own in processes.items()},
    }.items():
        shown = {name: lines[:most_lines] for name, lines in owners.items() if lines}
        yield from _owners_table([heading, "", "Innermost frame", "Time (estimate)"], shown, 3)


def _split_table(devices: dict[str, DeviceTimes]) -> Iterator[Table]:
    rows, has_unknown = [], any(device.unknown_ns for device in devices.values())
    for name, device in devices.items():
        split, delay_ns = device.split_ns, device.mean_launch_delay_ns
        whole_ns = split["busy"] + split["idle"] + device.unknown_ns
        parts = [share(split[part], whole_ns) for part in _PARTS]
        parts += [share(device.unknown_ns, whole_ns)] * has_unknown
        delay = "-" if delay_ns is None else duration_text(delay_ns)
        rows.append([name, duration_text(whole_ns), *parts, delay])
    headings = [*_PARTS.values(), *["Unknown (no data)"] * has_unknown]
    return table(["Time split", "Period", *headings, "Launch delay"], rows)


def startup_lines(processes: Processes) -> Iterator[Text]:
    startups = [own.startup for own in processes.values() if own.startup and not own.devices]
    notable = [startup for startup in startups if startup.total_ns > _NOTABLE_STARTUP_NS]
    if longest := max(notable, key=lambda startup: startup.total_ns, default=None):
        time = f"{'up to ' if len(notable) > 1 else ''}{duration_text(longest.total_ns)}"
        most = f", most at {longest.lines[0].label}" if longest.lines else ""
        yield line(f"Start-up, which these tables leave out: {time}{most}")


def earlier_work_lines(processes: Processes) -> Iterator[Text]:
    times = [device.earlier_ns for device in _devices(processes).values() if device.earlier_ns]
    if times:
        time = f"{'up to ' if len(times) > 1 else ''}{duration_text(max(times))}"
        yield line(f"Launched before the trace, and left out of steps, kernels and ops: {time}")


def no_step_lines(processes: Processes) -> Iterator[Text]:
    if processes and not any(own.step_times for own in processes.values()):
        yield line(f"{NO_STEPS[0].upper()}{NO_STEPS[1:]}.")


def step_table(processes: Processes) -> Iterator[Table]:
    stepping = {name: own.step_times for name, own in processes.items() if own.step_times}
    # They differ where the host runs ahead of its GPU.
    has_both = any(
        abs(steps.host_median_ns / (steps.median_ns or 1) - 1) > 0.05 for steps in stepping.values()
    )
    medians = ["Median, as the GPU's pace", "On the host"] if has_both else ["Median"]
    rows = []
    for name, steps in stepping.items():
        times = steps.median_ns, *[steps.host_median_ns] * has_both, steps.max_ns
        parts = steps.busy_ns, steps.exposed_communication_ns
        shares = (share(part_ns, steps.busy_ns + steps.idle_ns) for part_ns in parts)
        rows.append([name, f"{steps.count:,}", *map(duration_text, times), *shares])
    yield from table(["Steps", "Count", *medians, "Slowest", "Busy", "Exposed comm"], rows)
    by_phase = (
        [name, *(share(time_ns, sum(phases.values())) for time_ns in phases.values())]
        for name, steps in stepping.items()
        if (phases := steps.phases_ns)
    )
    yield from table(["Step time by phase", *map(str.capitalize, PHASES)], by_phase)
    regular = (
        ["" if at else name, row.label, f"{row.count:,}", *_mean_and_total(row)]
        for name, own in processes.items()
        for at, row in enumerate(own.regular_phases)
    )
    yield from table(["Regular phases", "", "Count", "Mean", "Time"], regular, names=2)


def _mean_and_total(row: NameRow) -> list[str]:
    return [duration_text(row.total_ns / max(row.count, 1)), duration_text(row.total_ns)]


def span_table(spans: list[SpanRow]) -> Iterator[Table]:
    rows = []
    for span in spans:
        times = span.p50_ns, span.p99_ns, span.max_ns, span.total_ns
        rows.append([span.label, f"{span.count:,}", *map(duration_text, times)])
    return table(["Span", "Count", "p50", "p99", "Longest", "Time"], rows)


def name_tables(
    tables: NameTables, processes: Processes, now_ns: int, most: int | None = None
) -> Iterator[Table]:
    """Those that are declared with a heading."""
    for name, declared in LISTED.items():
        if not (declared.only_without_gpu and has_kernels(processes)):
            heading = heading_of(name, tables.op_coverage is not None)
            yield from name_table(heading, tables.rows(name), now_ns, most)


def name_table(
    heading: str, rows: Sequence[NameRow], now_ns: int = 0, most: int | None = None
) -> Iterator[Table]:
    """A longest call has its date, unless that is the same as at `now_ns`."""
    whole_ns = sum(row.total_ns for row in rows)
    headings = [heading, "Calls", "Time", "Share", "Mean"]
    headings += ["Bytes"] * any(row.bytes is not None for row in rows)
    headings += ["Longest", "At"] * any(row.max_ns is not None for row in rows)

    def cells(row: NameRow) -> Iterator[str]:
        yield from (row.label, f"{row.count:,}", duration_text(row.total_ns))
        yield from (share(row.total_ns, whole_ns), duration_text(row.total_ns / max(row.count, 1)))
        if row.bytes is not None:
            yield f"{row.bytes:,}"
        if row.max_ns is not None:
            yield duration_text(row.max_ns)
        if isinstance(row.max_start_ns, int):
            yield instant_text(row.max_start_ns, now_ns)

    return table(headings, ([*cells(row)] for row in rows[:most]))


def _ranks_text(group: RankGroup) -> str:
    listed = runs_text(group.ranks)
    if group.count == 1:
        return f"rank {listed} ({group.host}, pid {group.pid})"
    return f"{group.count:,} ranks: {listed}{', …' if group.count > len(group.ranks) else ''}"


def stack_lines(groups: list[RankGroup], frames: int) -> Iterator[Text]:
    """The innermost frame comes last, as in a traceback."""
    for group in groups:
        stuck = ": the others wait for it" if group.stuck and len(groups) > 1 else ""
        yield line(_ranks_text(group) + stuck, "bold red" if group.stuck else "bold")
        for thread in group.threads:
            lasted = duration_text(thread.seen_ns - thread.since_ns)
            yield line(f"  {thread.thread}, at {thread.line.label} for {lasted}")
            for frame in thread.frames[-frames:]:
                place = f"  {frame.file}:{frame.line}" if frame.file else ""
                yield line(f"    {frame.function}{place}", "" if frame.user else "dim")


def job_lines(jobs: Sequence[JobSummary]) -> Iterator[Text]:
    for job in jobs:
        if job.ranks < 2:
            continue
        name = f"{short_label(job.job)}: " if len(jobs) > 1 else ""
        how = f", {job.inferred:,} inferred from issue order" if job.inferred else ""
        matched = f", {job.matched:,} collectives matched{how}" if job.matched else ""
        text = f"{name}{job.ranks} ranks{_shape_text(job.layout)}{matched}: {job.verdict}"
        text += ". Exact matching of NCCL calls needs torch 2.13" if job.lacks_sequence else ""
        said = [line(text, "bold yellow" if job.stragglers or job.replay.causes else "")]
        if job.imbalance:
            replay = job.replay
            steps = f"{replay.steps:,} steps with {replay.matched:,} calls"
            even = f"take {job.imbalance:.2f}x as long as with all work even"
            said.append(line(f"Replayed to within {replay.error:.1%}, {steps} {even}."))
        yield Text("\n").join(said)


def _shape_text(layout: Layout | None) -> str:
    if layout and layout.stages > 1:
        return f" in {layout.stages} stages of {layout.replicas}"
    if layout and len(layout.group_sizes) > 1:
        return f" in a mesh of {' x '.join(map(str, layout.group_sizes))}"
    return ""


def incident_line(incident: ReportedIncident, job: str = "") -> Text:
    prefix = "" if policy_of(incident.type).is_of_job else f"{who(incident, job)}: "
    return line(prefix + incident.text, "yellow")
