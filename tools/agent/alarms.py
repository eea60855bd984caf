"""What an agent does about an incident: it says so, passes it on, and saves the flight recorder."""

import contextlib
import re
from collections.abc import AsyncIterator, Callable

import trio
from msgspec import structs

from ...sinks.chrome.flight_recorder import FlightRecorder
from ...stream.analysis.incidents.policy import is_users_own, policy_of
from ...stream.model.incident import ReportedIncident
from ...stream.model.text import short_label
from ...stream.runtime.observers import Observers

# All ranks see one incident, and a job that is unwell has many. The page has every one.
QUIET_SECONDS = 60.0
_GATHER_SECONDS = 1.0  # for the other ranks' side of it


def _without_metadata(incident: ReportedIncident) -> str:
    """The files and hosts of earlier releases have a span's metadata in the text too."""
    if not incident.details.get("metadata"):
        return incident.text
    name = re.escape(short_label(str(incident.details.get("span", ""))))
    return re.sub(rf"({name}) \(.*\)(?= took | has not ended)", r"\1", incident.text, count=1)


class Alarms:
    def __init__(
        self,
        recorder: FlightRecorder,
        observers: Observers,
        live: bool,
        notify: Callable[[ReportedIncident, str], None] | None = None,
    ) -> None:
        self._recorder, self._observers, self._live = recorder, observers, live
        self._notify = notify
        self._said: dict[str, tuple[float, int]] = {}
        self._send, self._reasons = trio.open_memory_channel[str](16)
        self._is_over = trio.Event()

    def raise_alarm(self, incident: ReportedIncident, job: str = "") -> None:
        incident = structs.replace(incident, text=_without_metadata(incident))
        policy, now = policy_of(incident.type), trio.current_time()
        since, count = self._said.get(incident.type, (now, 0))
        since, count = (now, 0) if now > since + QUIET_SECONDS else (since, count)
        self._said[incident.type] = since, count + 1
        # What a file holds is no news, and is saved already.
        is_urgent = self._live and not policy.ends and not is_users_own(incident.incident)
        if count < policy.logged_per_minute:
            who = "" if policy.is_of_job else f"rank {incident.rank}, pid {incident.pid}: "
            self._observers.log(who + incident.text, "warning" if is_urgent else "info")
        if policy.saves_recorder and count < policy.saves_per_minute and is_urgent:
            self.save(incident.type.replace("_", "-"))
        if self._notify:
            try:
                self._notify(incident, job)
            except Exception as error:
                self._observers.log_bug("the notifications", error)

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
