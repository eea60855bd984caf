"""The answers as tables for a terminal. Names stay text: no markup, and no control characters."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from ..stream.analysis.incidents.policy import policy_of
from ..stream.analysis.ranks.stragglers import FEWEST_COLLECTIVES
from ..stream.analysis.time.idle import CAUSES
from ..stream.config.times import instant_text
from ..stream.model.text import duration_text, printable, short_label

NAME_TABLES = {
    "kernels": "Kernel",
    "ops": "GPU time by op",
    "annotations": "GPU time by annotation",
    "cpu_ops": "CPU time by op, inner ops included",
}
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


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], names: int = 1) -> Table:
    """The first `names` columns are text, and the rest numbers."""
    made = Table(box=None, pad_edge=False, header_style="bold")
    for at, heading in enumerate(headings):
        if at < names:
            made.add_column(line(heading), overflow="fold")
        else:
            made.add_column(line(heading), justify="right", no_wrap=True)
    for row in rows:
        made.add_row(*map(line, row))
    return made


def share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else "-"


def estimate_lines(*coverages: float | None) -> Iterator[Text]:
    """A line that says so, if any of these is the coverage of an estimate."""
    if any(one is not None for one in coverages):
        shares = " and ".join(share(1 if one is None else one, 1) for one in coverages)
        yield line(f"Times by op are estimates: ops were observed in {shares} of the time.", "bold")


def late_stack_lines(processes: list[dict[str, Any]]) -> Iterator[Text]:
    """A line that says so, if times by line are for another stretch than the rest."""
    apart = [one["lines_ns"] for one in processes if "lines_ns" in one]
    if lengths := sorted(int(end_ns) - int(start_ns) for start_ns, end_ns in apart):
        about = " to ".join(dict.fromkeys(f"{ns / 1e9:.0f}" for ns in (lengths[0], lengths[-1])))
        yield line(f"Stacks come late, so times by line are for the latest {about} s of them.")


def heading_of(table: str, is_estimate: bool) -> str:
    return NAME_TABLES[table] + " (estimate)" * (is_estimate and table.endswith("ops"))


def who(process: dict[str, Any]) -> str:
    job = f"{short_label(process['shown_job'])}: " if process.get("shown_job") else ""
    return f"{job}rank {process['rank']}, pid {process['pid']}"


def with_jobs(processes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """So that `who` names their jobs, if they have any."""
    return [one | {"shown_job": one["job"]} for one in processes]


def named(processes: list[dict[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each under a name of its own: hosts can share a pid, and a profiler's cycles share all."""
    alike = Counter(map(who, processes))
    cycles, seen = Counter((who(one), one["host"]) for one in processes), Counter[object]()
    for process in processes:
        key = name, host = who(process), process["host"]
        seen[key] += 1
        name += f" on {short_label(host)}" * (alike[name] > cycles[key])
        yield name + f", cycle {seen[key]}" * (cycles[key] > 1), process


def finding_lines(
    findings: list[dict[str, Any]], names_run: bool = False
) -> Iterator[RenderableType]:
    for number, one in enumerate(findings, 1):
        saving = f"up to {duration_text(int(one['saving_ns']))}, {one['share']:.0%} of the time"
        run = f", run {one['run']}" if names_run else ""
        yield Group(
            line(f"{number}. {one['title']}: {saving}", "bold yellow"),
            line(f"   Seen:  {one['evidence']}"),
            line(f"   Where: {one['place']}{run}"),
            line(f"   Fix:   {one['remedy']}"),
        )


def device_tables(processes: list[dict[str, Any]]) -> Iterator[RenderableType]:
    devices = {
        f"{place}, GPU {device['device']}": device
        for place, process in named(processes)
        for device in process["devices"]
    }
    if not devices:
        return
    splits, has_unknown = [], any(device["unknown_ns"] for device in devices.values())
    for place, device in devices.items():
        split, delay_ns = device["split_ns"], device["mean_launch_delay_ns"]
        whole_ns = split["busy"] + split["idle"] + device["unknown_ns"]
        parts = [share(split[part], whole_ns) for part in _PARTS]
        parts += [share(device["unknown_ns"], whole_ns)] * has_unknown
        delay = "-" if delay_ns is None else duration_text(delay_ns)
        splits.append([place, duration_text(whole_ns), *parts, delay])
    headings = [*_PARTS.values(), *["Unknown (no data)"] * has_unknown]
    yield table(["Time split", "Period", *headings, "Launch delay"], splits)
    estimate = " (estimate)" * any("op_coverage" in process for process in processes)
    causes = [key for key in CAUSES if any(one["idle_ns"].get(key) for one in devices.values())]
    if causes:
        yield table(
            [f"Why idle{estimate}", *(CAUSES[key].heading for key in causes)],
            (
                [
                    place,
                    *(share(one["idle_ns"].get(key, 0), one["split_ns"]["idle"]) for key in causes),
                ]
                for place, one in devices.items()
            ),
        )
    spans = [
        [place if not at else "", one["label"], duration_text(one["total_ns"])]
        for place, device in devices.items()
        for at, one in enumerate(
            [one for one in device["idle"] if one["name"]][: None if len(devices) == 1 else 1]
        )
    ]
    if spans:
        yield table([f"Idle during{estimate}", "", "Time"], spans, names=2)


def thread_tables(processes: list[dict[str, Any]], most: int) -> Iterator[RenderableType]:
    threads = [
        ["" if at else place, one["label"], duration_text(one["total_ns"])]
        for place, process in named(processes)
        for at, one in enumerate(process["main_thread"][: most if len(processes) == 1 else 3])
        if not process["devices"]
    ]
    if threads:
        estimate = " (estimate)" * any("op_coverage" in process for process in processes)
        yield table([f"Main thread, with no GPU{estimate}", "", "Time"], threads, names=2)


def startup_lines(processes: list[dict[str, Any]]) -> Iterator[RenderableType]:
    own = [one for one in processes if one.get("startup") and not one["devices"]]
    own = [one for one in own if one["startup"]["total_ns"] > _NOTABLE_STARTUP_NS]
    if process := max(own, key=lambda one: one["startup"]["total_ns"], default=None):
        time = f"{'up to ' * (len(own) > 1)}{duration_text(process['startup']['total_ns'])}"
        most = "".join(f", most at {one['label']}" for one in process["startup"]["lines"][:1])
        yield line(f"Start-up, which these tables leave out: {time}{most}")


def step_tables(processes: list[dict[str, Any]]) -> Iterator[RenderableType]:
    stepping = [
        (place, one["step_times"]) for place, one in named(processes) if one.get("step_times")
    ]
    # They differ where the host runs ahead of its GPU.
    has_both = any(
        abs(own["host_median_ns"] / (own["median_ns"] or 1) - 1) > 0.05 for _, own in stepping
    )
    medians = (
        {"Median, as the GPU's pace": "median_ns", "On the host": "host_median_ns"}
        if has_both
        else {"Median": "median_ns"}
    )
    rows = [
        [
            place,
            f"{own['count']:,}",
            *(duration_text(own[key]) for key in (*medians.values(), "max_ns")),
            *(
                share(own[part], own["busy_ns"] + own["idle_ns"])
                for part in ("busy_ns", "exposed_communication_ns")
            ),
        ]
        for place, own in stepping
    ]
    if rows:
        yield table(["Steps", "Count", *medians, "Slowest", "Busy", "Exposed comm"], rows)


def span_tables(spans: list[dict[str, Any]], most: int | None = None) -> Iterator[RenderableType]:
    times = "p50_ns", "p99_ns", "max_ns", "total_ns"
    if rows := [
        [one["label"], f"{one['count']:,}", *(duration_text(int(one[key])) for key in times)]
        for one in spans[:most]
    ]:
        yield table(["Span", "Count", "p50", "p99", "Longest", "Time"], rows)


def line_tables(processes: list[dict[str, Any]], most: int) -> Iterator[RenderableType]:
    devices = [
        (f"{place}, GPU {device['device']}", device.get("lines", []))
        for place, process in named(processes)
        for device in process["devices"]
    ]
    for heading, owners in (
        ("Idle by line of code", devices),
        (
            "Main thread by line of code",
            [(place, one.get("lines", [])) for place, one in named(processes)],
        ),
        (
            "Waiting for data, in workers",
            [(place, one.get("worker_lines", [])) for place, one in named(processes)],
        ),
    ):
        owners = [(place, lines) for place, lines in owners if lines]
        rows = [
            [
                "" if at else place,
                one["label"],
                one["innermost"]["label"] if one["innermost"] else "",
                duration_text(one["total_ns"]),
            ]
            for place, lines in owners
            for at, one in enumerate(lines[: most if len(owners) == 1 else 3])
        ]
        if rows:
            yield table([heading, "", "Innermost frame", "Time (estimate)"], rows, names=3)


def _ranks_text(group: dict[str, Any]) -> str:
    runs: list[list[int]] = []
    for rank in group["ranks"]:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1][1:] = [rank]
        else:
            runs.append([rank])
    listed = ", ".join("-".join(map(str, run)) for run in runs)
    if group["count"] == 1:
        return f"rank {listed} ({group['host']}, pid {group['pid']})"
    return f"{group['count']:,} ranks: {listed}{', …' * (group['count'] > len(group['ranks']))}"


def stack_lines(groups: list[dict[str, Any]], frames: int) -> Iterator[Text]:
    """The innermost frame comes last, as in a traceback."""
    for group in groups:
        stuck = ": the others wait for it" * (group["stuck"] and len(groups) > 1)
        yield line(_ranks_text(group) + stuck, "bold red" if group["stuck"] else "bold")
        for thread in group["threads"]:
            lasted = duration_text(thread["seen_ns"] - thread["since_ns"])
            yield line(f"  {thread['thread']}, at {thread['line']['label']} for {lasted}")
            for frame in thread["frames"][-frames:]:
                place = f"  {frame['file']}:{frame['line']}" * bool(frame["file"])
                yield line(f"    {frame['function']}{place}", "" if frame["user"] else "dim")


def name_table(
    heading: str, rows: list[dict[str, Any]], most: int | None = None, now_ns: int = 0
) -> Table:
    """A longest call has its date, unless that is the same as at `now_ns`."""
    whole_ns = sum(row["total_ns"] for row in rows)
    longest = ["Longest", "At"] * any("max_ns" in row for row in rows)

    def worst(row: dict[str, Any]) -> list[str]:
        if "max_ns" not in row:
            return [""] * len(longest)
        start_ns = int(row["max_start_ns"] or 0)
        return [duration_text(int(row["max_ns"])), instant_text(start_ns, now_ns) * bool(start_ns)]

    return table(
        [heading, "Calls", "Time", "Share", "Mean", *longest],
        (
            [
                row["label"],
                f"{row['count']:,}",
                duration_text(row["total_ns"]),
                share(row["total_ns"], whole_ns),
                duration_text(row["total_ns"] / max(row["count"], 1)),
                *worst(row),
            ]
            for row in rows[:most]
        ),
    )


def job_lines(jobs: list[dict[str, Any]]) -> Iterator[Text]:
    for job in jobs:
        if job["ranks"] < 2:
            continue
        how = f", {job['inferred']:,} inferred from issue order" if job["inferred"] else ""
        calm = "no straggler" if job["matched"] >= FEWEST_COLLECTIVES else "too few for a verdict"
        calm = calm if job["in_step"] else "no verdict: not in step"
        verdict = "; ".join(one["text"] for one in job["stragglers"]) or calm
        text = f"{job['ranks']} ranks, {job['matched']:,} collectives matched{how}: {verdict}"
        text = f"{short_label(job['job'])}: " * (len(jobs) > 1) + text
        text += ". Exact matching of NCCL calls needs torch 2.13" * job.get("lacks_sequence", False)
        yield line(text, "bold yellow" if job["stragglers"] else "")


def incident_line(incident: dict[str, Any]) -> Text:
    prefix = "" if policy_of(incident["type"]).is_of_job else f"{who(incident)}: "
    return line(prefix + incident["text"], "yellow")
