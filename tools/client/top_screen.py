"""`kinestream top`: the answers that stand beside the timeline, in a terminal."""

import contextlib
from collections.abc import Iterator

import msgspec
from rich.console import Group, RenderableType
from rich.live import Live
from websockets import ConnectionClosed
from websockets.sync.client import ClientConnection

from ...sinks.websocket import messages
from ...sinks.websocket.view_requests import Summary
from ...sources.subscription import open_route
from ...stream.model.errors import KinestreamError
from ...stream.model.losses import dropped_text, left_out_text
from ...stream.model.text import duration_text
from .. import terminal
from ..report.goodput_lines import goodput_lines

_INCIDENTS = 3


class _State(msgspec.Struct):
    """The latest message of each of these types. An agent sends a summary last."""

    status: messages.StatusMessage
    processes: messages.ProcessesMessage
    incidents: messages.IncidentsMessage
    summary: messages.SummaryMessage


def _states(connection: ClientConnection) -> Iterator[_State]:
    latest = {}
    with contextlib.suppress(ConnectionClosed):
        for message in map(msgspec.json.decode, connection):
            latest[message["type"]] = message
            if "summary" in latest and message["type"] in ("status", "summary"):
                try:
                    yield msgspec.convert(latest, _State, strict=False)  # times come as strings
                except msgspec.ValidationError as error:
                    raise KinestreamError(f"cannot read what the agent sent: {error}") from None
    if not latest.get("status", {}).get("ended"):
        raise KinestreamError("the connection to the agent was lost")


def _heading(status: messages.StatusMessage, seconds: float) -> Iterator[RenderableType]:
    state = "ended" if status.ended else "paused" if status.paused else "live"
    state = "waiting for a job" if status.now_ns is None and state == "live" else state
    simulated = ", simulated GPU" if status.simulated else ""
    yield terminal.line(f"kinestream: {state}{simulated}, the last {seconds:g} s", "bold")
    cpu = "-" if status.cpu_share is None else f"{status.cpu_share:.0%}"
    yield terminal.line(
        f"{status.activities:,} activities, lag {duration_text(status.lag_ns)}, "
        f"agent {cpu} of a core and {status.memory_bytes / 1e6:,.0f} MB, "
        f"{dropped_text(status.dropped)}"
    )
    if status.left_out:
        yield terminal.line(left_out_text(status.left_out))
    if cost := max(status.costs, key=lambda cost: cost.overhead, default=None):
        yield terminal.line(
            f"cost to the job: {'up to ' if len(status.costs) > 1 else ''}{cost.overhead:.1%}, "
            f"with ops observed {cost.op_coverage:.1%} of the time"
        )


def _screen(state: _State, seconds: float, rows: int) -> Iterator[RenderableType]:
    status, summary = state.status, state.summary
    yield from _heading(status, seconds)
    jobs = {process.key: process.job for process in state.processes.processes}
    for hang in status.hangs:
        job = f"{jobs[hang.process]}: " if jobs.get(hang.process) else ""
        yield terminal.line(f"{job}rank {hang.rank}: {hang.text}", "bold red")
    yield from goodput_lines(status.goodput)
    yield from terminal.job_lines(status.jobs)
    for incident in state.incidents.incidents[-_INCIDENTS:]:
        yield terminal.incident_line(incident, jobs.get(incident.process, ""))
    yield from terminal.finding_lines(summary.findings)
    yield from terminal.estimate_lines(summary.op_coverage)
    yield from terminal.late_stack_lines(summary.processes)
    processes = terminal.named(summary.processes, with_jobs=True)
    for table in (
        *terminal.step_table(processes),
        *terminal.span_table(summary.spans[: min(rows, 5)]),
        *terminal.time_tables(processes, rows, min(rows, 5)),
        *terminal.name_tables(summary, processes, summary.end_ns, rows),
    ):
        yield from ("", table)


def show_top(url: str, token: str | None, seconds: float, once: bool) -> int:
    console = terminal.open_console()
    with open_route(url, "view", token) as connection, contextlib.suppress(KeyboardInterrupt):
        connection.send(msgspec.json.encode(Summary(span_ns=round(seconds * 1e9))), text=True)
        states = _states(connection)
        if once or not console.is_terminal:
            if state := next(states, None):
                console.print(Group(*_screen(state, seconds, 10)))
            return 0
        with Live(console=console, auto_refresh=False, vertical_overflow="crop") as live:
            for state in states:
                rows = max((console.height - 24) // 3, 3)
                live.update(Group(*_screen(state, seconds, rows)), refresh=True)
    return 0
