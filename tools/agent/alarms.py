"""What an agent does about an incident: it says so, and saves the flight recorder."""

import contextlib
import re
from collections.abc import AsyncIterator

import trio

from ...sinks.chrome.flight_recorder import FlightRecorder
from ...stream.model.incident import ReportedIncident
from ...stream.model.text import short_label
from ...stream.runtime.observers import Observers

# All ranks see one incident, and a job that is unwell has many. The page has every one.
QUIET_SECONDS = 60.0
_LINES_AT_ONCE = {"hang": 8, "hang_ended": 8}
_SAVED = {one: one.replace("_", "-") for one in ("slow_step", "slow_span", "out_of_memory", "hang")}
_GATHER_SECONDS = 1.0  # for the other ranks' side of it


def _for_the_log(incident: ReportedIncident) -> str:
    """The files and hosts of earlier releases have a span's metadata in the text too."""
    text: str = incident.text
    details = incident.details
    if not details.get("metadata"):
        return text
    name = re.escape(short_label(str(details.get("span", ""))))
    return re.sub(rf"({name}) \(.*\)(?= took | has not ended)", r"\1", text, count=1)


class Alarms:
    def __init__(self, recorder: FlightRecorder, observers: Observers, live: bool) -> None:
        self._recorder, self._observers, self._live = recorder, observers, live
        self._said: dict[str, tuple[float, int]] = {}
        self._send, self._reasons = trio.open_memory_channel[str](16)
        self._is_over = trio.Event()

    def raise_alarm(self, incident: ReportedIncident) -> None:
        sort, now = incident.type, trio.current_time()
        since, count = self._said.get(sort, (now, 0))
        since, count = (now, 0) if now > since + QUIET_SECONDS else (since, count)
        self._said[sort] = since, count + 1
        if count < _LINES_AT_ONCE.get(sort, 1):
            who = "" if sort == "straggler" else f"rank {incident.rank}, pid {incident.pid}: "
            # What a file holds is no news, and is saved already.
            is_urgent = self._live and not sort.endswith("_ended")
            self._observers.log(who + _for_the_log(incident), "warning" if is_urgent else "info")
        if sort in _SAVED and not count and self._live:
            self.save(_SAVED[sort])

    def save(self, reason: str) -> None:
        with contextlib.suppress(trio.WouldBlock):
            self._send.send_nowait(reason)

    @contextlib.asynccontextmanager
    async def saving(self) -> AsyncIterator[None]:
        """Saves while the block runs, and waits at its end for those that were asked for."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_saving)
            with self._send:
                yield
            self._is_over.set()

    async def _keep_saving(self) -> None:
        async for reason in self._reasons:
            with trio.move_on_after(_GATHER_SECONDS):
                await self._is_over.wait()
            try:
                await self._recorder.save(reason)
            except Exception as error:
                self._observers.log_bug("the flight recorder", error)
