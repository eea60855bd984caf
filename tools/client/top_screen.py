"""`kinestream top`: the answers that stand beside the timeline, in a terminal."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import msgspec
from rich.console import Group, RenderableType
from rich.live import Live
from websockets import ConnectionClosed
from websockets.sync.client import ClientConnection

from ...sources.subscription import open_route
from ...stream.model.errors import KinestreamError
from ...stream.model.losses import Dropped, dropped_text
from ...stream.model.text import duration_text
from .. import terminal

_INCIDENTS = 3
State = dict[str, dict[str, Any]]  # the latest message of each type


def _states(connection: ClientConnection) -> Iterator[State]:
    state: State = {}
    with contextlib.suppress(ConnectionClosed):
        for data in connection:
            message = json.loads(data)
            state[message["type"]] = message
            if "summary" in state and message["type"] in ("status", "summary"):
                yield state
    if not state.get("status", {}).get("ended"):
        raise KinestreamError("the connection to the agent was lost")


def _heading(status: dict[str, Any], seconds: float) -> Iterator[RenderableType]:
    state = "ended" if status["ended"] else "paused" if status["paused"] else "live"
    state = "waiting for a job" if status["now_ns"] is None and state == "live" else state
    yield terminal.line(
        f"kinestream: {state}{', simulated GPU' * status['simulated']}, the last {seconds:g} s",
        "bold",
    )
    cpu = "-" if status["cpu_share"] is None else f"{status['cpu_share']:.0%}"
    yield terminal.line(
        f"{status['activities']:,} activities, lag {duration_text(int(status['lag_ns']))}, "
        f"agent {cpu} of a core and {status['memory_bytes'] / 1e6:,.0f} MB, "
        f"{dropped_text(msgspec.convert(status['dropped'], list[Dropped], strict=False))}"
    )
    if cost := max(status.get("costs", ()), key=lambda one: one["overhead"], default=None):
        yield terminal.line(
            f"cost to the job: {'up to ' * (len(status['costs']) > 1)}{cost['overhead']:.1%}, "
            f"with ops observed {cost['op_coverage']:.1%} of the time"
        )


def _screen(state: State, seconds: float, rows: int) -> Iterator[RenderableType]:
    status, summary = state["status"], state["summary"]
    yield from _heading(status, seconds)
    jobs = {one["key"]: one["job"] for one in state["processes"]["processes"]}
    for hang in status["hangs"]:
        job = f"{jobs[hang['process']]}: " if jobs.get(hang["process"]) else ""
        yield terminal.line(f"{job}rank {hang['rank']}: {hang['text']}", "bold red")
    yield from terminal.job_lines(status["jobs"])
    for one in state["incidents"]["incidents"][-_INCIDENTS:]:
        yield terminal.incident_line(one | {"shown_job": jobs.get(one["process"])})
    yield from terminal.finding_lines(summary.get("findings", []))
    yield from terminal.estimate_lines(summary.get("op_coverage"))
    yield from terminal.late_stack_lines(summary["processes"])
    named = ("kernels", "ops") if summary["kernels"] else ("cpu_ops",)
    processes = terminal.with_jobs(summary["processes"])
    for table in (
        *terminal.step_tables(processes),
        *terminal.span_tables(summary.get("spans", []), min(rows, 5)),
        *terminal.device_tables(processes),
        *terminal.thread_tables(processes, rows),
        *terminal.line_tables(processes, min(rows, 5)),
        *(
            terminal.name_table(
                terminal.heading_of(name, "op_coverage" in summary),
                summary[name],
                rows,
                int(summary["end_ns"]),
            )
            for name in named
            if summary[name]
        ),
    ):
        yield from ("", table)


def show_top(url: str, token: str | None, seconds: float, once: bool) -> int:
    console = terminal.open_console()
    with open_route(url, "view", token) as connection, contextlib.suppress(KeyboardInterrupt):
        connection.send(json.dumps({"type": "summary", "span_ns": round(seconds * 1e9)}))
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
