"""How often incidents save the flight recorder."""

import contextlib

import trio
import trio.testing
from kinestream.sinks.chrome.file import Destination
from kinestream.sinks.chrome.flight_recorder import FlightRecorder
from kinestream.stream.config.trace_ids import TraceIds
from kinestream.stream.model.incident import ReportedIncident
from kinestream.stream.model.losses import Ledger
from kinestream.stream.runtime.history import History
from kinestream.stream.runtime.observers import Observers
from kinestream.tools.agent.alarms import Alarms


def saves_for(folder, incidents):
    """Takes each incident's second and type. Returns how many saves there were."""
    saves = []

    class Recorder(FlightRecorder):
        def _write(self, capture, batches):
            saves.append(capture)
            return []

    async def main(observers):
        recorder = Recorder(Destination(folder), 1, History(), TraceIds(), Ledger(), observers)
        alarms = Alarms(recorder, observers, live=True)
        async with alarms.saving():
            for second, sort in incidents:
                while trio.current_time() < second:
                    clock.jump(0.5)
                    await trio.testing.wait_all_tasks_blocked()
                    while trio.to_thread.current_default_thread_limiter().borrowed_tokens:
                        await trio.lowlevel.checkpoint()
                    await trio.testing.wait_all_tasks_blocked()
                alarms.raise_alarm(ReportedIncident(sort, 0, 0, "", {}, 1, 1, 1, "host", 0))
                await trio.testing.wait_all_tasks_blocked()

    with contextlib.closing(Observers(lambda _: None)) as observers:
        trio.run(main, observers, clock=(clock := trio.testing.MockClock()))
    return len(saves)


def test_a_type_of_incident_is_saved_once_a_minute(tmp_path):
    assert saves_for(tmp_path, [(second, "hang") for second in range(0, 600, 40)]) == 8


def test_a_save_that_had_to_wait_does_not_hide_the_next_minutes(tmp_path):
    incidents = [(0, "slow_step"), (0, "slow_span"), (0, "hang"), (61, "hang")]
    assert saves_for(tmp_path, incidents) == 4
