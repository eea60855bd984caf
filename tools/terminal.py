"""The answers as tables for a terminal. Names stay text: no markup, and no control characters."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ..stream.analysis.idle import CAUSES
from ..stream.analysis.stragglers import FEWEST_COLLECTIVES
from ..stream.model.text import duration_text, printable

NAME_TABLES = {
    "kernels": "Kernel",
    "ops": "GPU time by op",
    "annotations": "GPU time by annotation",
    "cpu_ops": "CPU time by op, inner ops included",
}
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


def heading_of(table: str, is_estimate: bool) -> str:
    return NAME_TABLES[table] + " (estimate)" * (is_estimate and table.endswith("ops"))


def who(process: dict[str, Any]) -> str:
    return f"rank {process['rank']}, pid {process['pid']}"


def device_tables(processes: list[dict[str, Any]]) -> Iterator[RenderableType]:
    devices = {
        f"{who(process)}, GPU {device['device']}": device
        for process in processes
        for device in process["devices"]
    }
    if not devices:
        return
    splits = []
    for place, device in devices.items():
        split, delay_ns = device["split_ns"], device["mean_launch_delay_ns"]
        whole_ns = split["busy"] + split["idle"]
        parts = (share(split[part], whole_ns) for part in _PARTS)
        delay = "-" if delay_ns is None else duration_text(delay_ns)
        splits.append([place, duration_text(whole_ns), *parts, delay])
    yield table(["Time split", "Period", *_PARTS.values(), "Launch delay"], splits)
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
        ["" if at else who(process), one["label"], duration_text(one["total_ns"])]
        for process in processes
        for at, one in enumerate(process["main_thread"][: most if len(processes) == 1 else 3])
        if not process["devices"]
    ]
    if threads:
        estimate = " (estimate)" * any("op_coverage" in process for process in processes)
        yield table([f"Main thread, with no GPU{estimate}", "", "Time"], threads, names=2)


def name_table(heading: str, rows: list[dict[str, Any]], most: int | None = None) -> Table:
    whole_ns = sum(row["total_ns"] for row in rows)
    return table(
        [heading, "Calls", "Time", "Share", "Mean"],
        (
            [
                row["label"],
                f"{row['count']:,}",
                duration_text(row["total_ns"]),
                share(row["total_ns"], whole_ns),
                duration_text(row["total_ns"] / max(row["count"], 1)),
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
        yield line(text, "bold yellow" if job["stragglers"] else "")


def incident_line(incident: dict[str, Any]) -> Text:
    prefix = "" if incident["type"] == "straggler" else f"{who(incident)}: "
    return line(prefix + incident["text"], "yellow")
