"""Saves a capture. The client writes the files, so that it cannot make an agent write."""

import contextlib
import signal
import sys
import time
from collections.abc import Generator
from pathlib import Path

from ...sinks.chrome.capture import Capture
from ...sinks.chrome.file import Destination
from ...sinks.chrome.flight_recorder import last_seconds
from ...sources.subscription import Subscription
from ...stream.config.capture_request import Request
from ...stream.model.batch import Batch
from ...stream.model.errors import KinestreamError
from ...stream.model.losses import Ledger, loss_text
from ...stream.runtime.capture_window import CaptureWindow
from ...stream.runtime.observers import Observers
from ..agent.endpoints import check_trace_dir
from .remote import command


def save_capture(
    url: str, token: str | None, folder: Path, request: Request, last_s: float | None
) -> int:
    check_trace_dir(folder)
    with contextlib.closing(Observers()) as observers:
        with Subscription(url, history=last_s is not None, token=token) as stream:
            ledger, group = Ledger(), stream.greeting["group_trace_id"]
            saved = Capture(Destination(folder), request, group, ledger, observers)
            if last_s is None:
                batches = _coming(stream, url, token, request, saved, observers)
            else:
                batches = _recent(stream, last_s, observers)
            try:
                with contextlib.closing(batches):
                    for batch in batches:
                        saved.write(batch)
                        for loss in batch.losses:
                            ledger.record(loss)
            finally:
                paths = saved.finish()
                for path in paths:
                    print(path)
        lost = ledger.listed()
        for dropped in lost:
            observers.log(f"activities are missing: {loss_text(dropped)}", "warning")
        if not paths:
            raise KinestreamError("nothing was captured: there was no activity in that window")
        observers.log(f"saved capture {saved.ids['trace_id']}")
    return int(any(dropped.stage == "trace_file" for dropped in lost))


def _recent(
    stream: Subscription, seconds: float, observers: Observers
) -> Generator[Batch, None, None]:
    batches = []
    while stream.in_history:
        if (batch := stream.poll()) is not None:
            batches.append(batch)
    if stream.forgotten_ns is not None:
        held_s = (max(batch.clock_ns for batch in batches) - stream.forgotten_ns) / 1e9
        if held_s < seconds:
            observers.log(f"the agent holds only the last {held_s:.1f} s", "warning")
    yield from last_seconds(batches, seconds)


def _note_interruptions() -> list[int]:
    """Ctrl-C or SIGTERM ends a capture between two batches, so that its files are whole."""
    received: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(
            number, lambda which, _: sys.exit(128 + which) if received else received.append(which)
        )
    return received


def _coming(
    stream: Subscription,
    url: str,
    token: str | None,
    request: Request,
    saved: Capture,
    observers: Observers,
) -> Generator[Batch, None, None]:
    is_live = stream.greeting["live"]
    with contextlib.ExitStack() as stack:
        window = None
        must_ask = request.changes_job or stream.greeting["paused"]
        if must_ask or stream.greeting.get("sampled"):
            kinds = request.activities and request.with_steps(request.activities)
            unlinked = request.no_external_correlation
            change = command(
                url,
                token,
                type="request",
                kinds=kinds and ",".join(kind.label for kind in kinds),
                external_correlation=None if unlinked is None else not unlinked,
                shapes=request.record_shapes,
                backlog_mb=request.backlog_mb,
                **saved.ids,
            )
            try:
                window = CaptureWindow(request, stack.enter_context(change).at_ns)
            except KinestreamError as error:
                if must_ask:
                    raise
                observers.log(f"this capture may hold only a sample of the ops: {error}", "warning")
        if is_live and not window:
            window = CaptureWindow(request, stream.greeting["time_ns"])
        if window and window.lateness_s:
            late = (
                f"PROFILE_START_TIME was {window.lateness_s:.1f} s ago, so the capture starts now"
            )
            observers.log(late, "warning")
        interruptions = _note_interruptions()
        observers.log("waiting for the job's next step" if request.counts_steps else "capturing")
        # The agent's clock, which on another host need not be ours.
        offset_ns = stream.greeting["time_ns"] - time.time_ns()
        while not (window and window.is_done(time.time_ns() + offset_ns if is_live else None)):
            if stream.has_ended or interruptions:
                why = "interrupted" if interruptions else "the session has ended"
                observers.log(f"{why}; saving what has arrived", "warning")
                break
            if (batch := stream.poll()) is not None:
                window = window or CaptureWindow(request, batch.clock_ns)
                yield window.feed(batch)
        else:
            for warning in window.warnings():
                observers.log(warning, "warning")
    yield from window.unfinished() if window else ()
