"""Saves a chosen stretch of the stream as one window."""

import contextlib
import gzip
import shutil
import time
from pathlib import Path

import trio

from ...stream.config.capture_request import Request
from ...stream.config.trace_ids import TraceIds
from ...stream.model.batch import Batch
from ...stream.model.errors import KinestreamError
from ...stream.model.losses import Ledger
from ...stream.runtime.capture_window import CaptureWindow
from ...stream.runtime.control import BusyError, Control
from ...stream.runtime.fanout import Outlet
from ...stream.runtime.observers import Observers
from .file import Destination
from .windows import Windows

_LEAD_NS = 2 * 10**9  # for the jobs to hear of a capture before it begins


class Capture:
    """Batches on their way into one window. It has trace IDs of its own, and blocks on the disk."""

    def __init__(
        self,
        destination: Destination,
        request: Request,
        group_trace_id: str,
        ledger: Ledger,
        observers: Observers,
    ) -> None:
        self.ids = TraceIds(request.trace_id, request.group_trace_id or group_trace_id).ids()
        self.request, self.observers = request, observers
        self._paths: list[tuple[Path, int]] = []  # each with its pid
        self._windows = Windows(
            destination._replace(ids=self.ids),
            ledger,
            observers,
            lambda path, process: self._paths.append((path, process.pid)),
            is_single=True,
        )
        self._has_begun = False

    def write(self, batch: Batch) -> None:
        if not self._has_begun:
            if not (len(batch) or batch.losses or batch.incidents):
                return
            self._windows.advance(int(batch["end_ns"].min(initial=batch.clock_ns)))
            self._has_begun = True
        self._windows.write(batch)

    def finish(self) -> list[Path]:
        self._windows.close()
        paths, log_file = [], self.request.log_file
        for path, pid in self._paths:
            paths.append(_move_to_log_file(path, pid, log_file) if log_file else path)
            self.observers.tell("destination", kind="capture_file", target=str(paths[-1]))
        return paths


def _move_to_log_file(path: Path, pid: int, log_file: Path) -> Path:
    """Kineto's naming: the pid goes before ".json", and only ".gz" asks for compression."""
    stem, dot_json, rest = log_file.name.partition(".json")
    target = log_file.with_name(f"{stem}_{pid}{dot_json}{rest}")
    if target.suffix != ".gz":
        plain = path.with_suffix(".plain")
        with gzip.open(path) as packed, plain.open("wb") as unpacked:
            shutil.copyfileobj(packed, unpacked)
        plain.replace(path)
    path.replace(target)
    for folder in path.parents:
        if folder == target.parent or any(folder.iterdir()):
            break
        folder.rmdir()
    return target


async def scheduled_capture(capture: Capture, control: Control, batches: Outlet) -> None:
    """The sink for a window that the agent's own configuration file describes."""
    why_empty = "there was no activity in its window"
    try:
        await _fill(capture, control, batches)
    except KinestreamError as error:
        why_empty = str(error)
    paths = await trio.to_thread.run_sync(capture.finish, abandon_on_cancel=True)
    if paths:
        capture.observers.log(f"saved the configured capture in {paths[0].parent}")
    else:
        capture.observers.log(f"the configured capture holds nothing: {why_empty}", "warning")
    async for _ in batches:  # leaving would count the rest of the run as dropped
        pass


async def _fill(capture: Capture, control: Control, batches: Outlet) -> None:
    window = None
    with contextlib.ExitStack() as asking:
        async for batch in batches:
            started_ns = min(batch.process.started_ns, time.time_ns())
            window = window or CaptureWindow(capture.request, started_ns)
            await trio.to_thread.run_sync(capture.write, window.feed(batch), abandon_on_cancel=True)
            if window.is_done():
                for warning in window.warnings():
                    capture.observers.log(warning, "warning")
                break
            behind_ns = max(time.time_ns() - batch.clock_ns, 0)
            if not window.begins_within(_LEAD_NS + behind_ns):
                asking.close()
            elif control.holds_back:
                with contextlib.suppress(BusyError):  # this request or another is in force
                    asking.enter_context(control.request(capture.ids["trace_id"], control.standing))
    for batch in window.unfinished() if window else ():
        await trio.to_thread.run_sync(capture.write, batch, abandon_on_cancel=True)
