"""Queues incidents for a webhook, tries each a few times, and says what it has left out."""

import math
from collections import Counter, deque
from typing import NamedTuple

import trio

from ...stream.analysis.incidents.policy import is_users_own, subject_of
from ...stream.config.webhook import Webhook
from ...stream.model.incident import ReportedIncident
from ...stream.runtime.observers import Observers
from ...stream.runtime.status import Status
from .messages import Places, incident_message, left_out_message, left_out_text
from .posting import post
from .rate_limit import WINDOW_SECONDS, RateLimit

LAST_SECONDS = 5.0  # for which an agent that ends goes on trying
RETRY_SECONDS = 1.0, 4.0, 16.0, 60.0
STALE_SECONDS = 600.0  # after which a message is given up
MOST_WAITING = 64
_APART_SECONDS = 1.0  # as Slack asks
_URGENT = "crash", "hang"


class _Message(NamedTuple):
    type: str
    body: bytes
    stale_at: float


class _Queue:
    def __init__(self) -> None:
        self.messages: deque[_Message] = deque()  # the first stays while it is tried
        self.changed = trio.Event()
        # A try that was given up keeps its thread while it looks up a name.
        self.threads = trio.CapacityLimiter(2)


class Notifier:
    def __init__(
        self, webhook: Webhook, places: Places, status: Status, observers: Observers
    ) -> None:
        self._webhook, self._places = webhook, places
        self._status, self._observers = status, observers
        # With a queue of their own, crashes and hangs never wait for the tries of a slow step.
        self._urgent, self._ordinary, self._limit = _Queue(), _Queue(), RateLimit()
        self._held_until = -math.inf  # by the receiver's Retry-After
        # By type and reason: all that were left out, and those that the receiver has been told of.
        self._left_out, self._told = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
        self._ending, self._has_ended, self._scope = trio.Event(), trio.Event(), trio.CancelScope()

    def add(self, incident: ReportedIncident, job: str) -> None:
        """Never waits."""
        if is_users_own(incident.incident):
            return
        queue = self._urgent if subject_of(incident.incident) in _URGENT else self._ordinary
        now = trio.current_time()
        if len(queue.messages) >= MOST_WAITING:
            self._left_out[incident.type, "queue full"] += 1
        elif not self._limit.allows(incident.type, job, now):
            self._left_out[incident.type, "rate limit"] += 1
        else:
            body = incident_message(incident, job, self._places, self._status.simulated)
            queue.messages.append(_Message(incident.type, body, now + STALE_SECONDS))
            queue.changed.set()

    async def run(self) -> None:
        """Returns after `finish`."""
        with self._scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_posting, self._urgent)
                nursery.start_soon(self._keep_posting, self._ordinary)
                nursery.start_soon(self._keep_telling_left_out)
            await self._tell_left_out()
        for message in (*self._urgent.messages, *self._ordinary.messages):
            self._left_out[message.type, "agent ended"] += 1
        if self._left_out:
            self._observers.log(f"--notify: in all, {left_out_text(self._left_out)}", "warning")
        self._has_ended.set()

    async def finish(self) -> None:
        """Call after the last incident. Waits for at most LAST_SECONDS."""
        self._scope.relative_deadline = LAST_SECONDS
        for event in (self._ending, self._urgent.changed, self._ordinary.changed):
            event.set()
        await self._has_ended.wait()

    async def _keep_posting(self, queue: _Queue) -> None:
        while queue.messages or not self._ending.is_set():
            if not queue.messages:
                queue.changed = trio.Event()
                await queue.changed.wait()
                continue
            message, is_posted = queue.messages[0], False
            with trio.move_on_at(message.stale_at):
                is_posted = await self._deliver(message.body, queue, RETRY_SECONDS)
            queue.messages.popleft()
            if not is_posted:
                self._left_out[message.type, "failed"] += 1
            if queue.messages or not self._ending.is_set():
                await self._pause(_APART_SECONDS)

    async def _keep_telling_left_out(self) -> None:
        logged = Counter[tuple[str, str]]()
        while True:
            with trio.move_on_after(WINDOW_SECONDS):
                await self._ending.wait()
                return
            if news := self._left_out - logged:
                self._observers.log(f"--notify: {left_out_text(news)}", "warning")
                logged += news
            with trio.move_on_after(WINDOW_SECONDS):
                await self._tell_left_out()

    async def _tell_left_out(self) -> None:
        """One try, since the next time has these too."""
        if untold := self._left_out - self._told:
            if await self._deliver(left_out_message(untold, self._places), self._ordinary, ()):
                self._told += untold

    async def _deliver(self, body: bytes, queue: _Queue, pauses_s: tuple[float, ...]) -> bool:
        for pause_s in (0, *pauses_s):
            await self._pause(pause_s)
            while trio.current_time() < self._held_until:
                await trio.sleep_until(self._held_until)
            if not (failure := await post(self._webhook, body, queue.threads)):
                return True
            self._observers.warn_once(f"--notify: a post failed: {failure.reason}")
            if not failure.may_pass:
                break
            asked_until = trio.current_time() + min(failure.retry_after_s, STALE_SECONDS)
            self._held_until = max(self._held_until, asked_until)
        return False

    async def _pause(self, seconds: float) -> None:
        """An agent that ends is in a hurry."""
        hurried_until = trio.current_time() + min(seconds / 4, 1)
        with trio.move_on_after(seconds):
            await self._ending.wait()
        await trio.sleep_until(hurried_until)
