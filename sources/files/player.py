"""Ships recordings in order of time, as their collectors would have."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import trio

from ...stream.analysis.incidents.policy import POLICIES, policy_of
from ...stream.config.settings import Config
from ...stream.model.batch import Shipment
from ...stream.model.losses import Loss
from ...stream.model.rows import FOREVER, Rows
from ...stream.runtime.pipeline import Sender
from .loaded_trace import LoadedTrace

SHIPMENT_ROWS = 1 << 14
_LONGEST_SLICE_SECONDS = 10.0
_TICK_SECONDS = 0.05
_LONGEST_GAP_SECONDS = 1.0


class Player:
    """`speed` is trace seconds per second. Looping moves the times to the present."""

    def __init__(
        self,
        recordings: list[LoadedTrace],
        config: Config,
        speed: float = math.inf,
        loop: bool = False,
    ) -> None:
        self._recordings = recordings
        self._config, self._speed, self._loop = config, speed, loop
        self._first_ns = min(recording.first_ns for recording in recordings)
        self._period_ns = max(trace.last_ns for trace in recordings) - self._first_ns + 1000

    async def run(
        self, send: Sender, prepare: Callable[[Shipment], Shipment] = lambda shipment: shipment
    ) -> None:
        links = not self._config.no_external_correlation
        shift_ns = time.time_ns() - self._first_ns if self._loop else 0
        for recording in self._recordings:
            recording.process.started_ns += shift_ns
            process = recording.process
            if self._loop:
                process.cut, process.gpu_starts_ns, process.gpu_end_ns = None, {}, 0
                process.earlier_work = None
            process.recorded = [said for said in process.recorded if self._is_retold(said.type)]
            # Some steps of a job cannot tell what all of them did.
            is_cut = bool(process.cut and process.cut.extent) or bool(recording.gaps)
            if is_cut or recording.ended_ns:
                types = (name for name, policy in POLICIES.items() if is_cut or policy.option)
                process.retold_types = frozenset(filter(self._is_retold, types))
        # No longer than a window, or the trace writer would have many of them open at once.
        slice_s = min(
            _TICK_SECONDS * self._speed, _LONGEST_SLICE_SECONDS, self._config.roll_seconds
        )
        due = trio.current_time()
        for lap in itertools.count() if self._loop else [0]:
            reached_ns = self._first_ns
            for from_ns, until_ns in self._slices(max(int(slice_s * 1e9), 1)):
                gap_s = (until_ns - reached_ns) / 1e9 / self._speed
                due, reached_ns = due + min(gap_s, _LONGEST_GAP_SECONDS), until_ns
                await trio.sleep_until(due)
                for recording in self._recordings:
                    for shipment in self._shipments(recording, from_ns, until_ns, shift_ns, lap):
                        rows = shipment.rows if links else shipment.rows.without("op_id", "op")
                        await send.send(prepare(replace(shipment, rows=rows)))
            shift_ns += self._period_ns
            for recording in self._recordings:
                recording.rewind()

    def _is_retold(self, incident_type: str) -> bool:
        """Whoever sets a threshold asks for a new judgement."""
        option = policy_of(incident_type).option
        is_anew = option and getattr(self._config, option) != getattr(Config, option)
        return not is_anew and not self._loop

    def _slices(self, longest_ns: int) -> Iterator[tuple[int, int]]:
        """Stretches of time that are short, hold a modest number of rows, and skip the gaps."""
        while left := [ends for trace in self._recordings if len(ends := trace.unshipped_ends)]:
            from_ns = min(int(ends[0]) for ends in left)
            filled = [int(ends[SHIPMENT_ROWS - 1]) for ends in left if len(ends) >= SHIPMENT_ROWS]
            last_ns = max(int(ends[-1]) for ends in left)
            yield from_ns, min(from_ns + longest_ns, last_ns, *filled)

    def _shipments(
        self, recording: LoadedTrace, from_ns: int, until_ns: int, shift_ns: int, lap: int
    ) -> Iterator[Shipment]:
        def moved(rows: Rows) -> Rows:
            is_moved = self._loop and len(rows)
            return _shift(rows, shift_ns, lap * recording.id_span) if is_moved else rows

        # A job that we watched has idle time after its last GPU work, as it had live.
        may_idle = self._loop or bool(recording.process.command)
        is_due = recording.first_ns <= until_ns and len(recording.unshipped_ends) > 0
        while is_due:
            is_first = recording.shipped == lap == 0
            rows = recording.next_rows(until_ns, SHIPMENT_ROWS)
            is_last = not len(recording.unshipped_ends)
            is_due = not is_last and recording.unshipped_ends[0] <= until_ns
            is_final = is_last and not self._loop
            gaps = recording.next_gaps(FOREVER if is_last else until_ns)
            losses = recording.losses if is_first and len(rows) else ()
            yield Shipment(
                recording.process,
                moved(rows),
                watermark_ns=None if is_due else until_ns + shift_ns + 1,
                open_spans=Rows() if is_due else moved(recording.open_spans(until_ns)),
                open_calls=Rows() if is_due else moved(recording.open_calls(until_ns)),
                clock_ns=max(from_ns + shift_ns, recording.ended_ns if is_final else 0),
                steady_ns=from_ns + shift_ns,
                may_launch=recording.may_launch,
                losses=(*losses, *(_shift_loss(gap, shift_ns) for gap in gaps)),
                final=is_final,
                settled_ns=min(recording.next_launch_ns, until_ns, recording.last_ns) + shift_ns,
                has_more_work=may_idle or recording.next_launch_ns != FOREVER,
            )


def _shift_loss(loss: Loss, by_ns: int) -> Loss:
    return replace(loss, start_ns=loss.start_ns + by_ns, end_ns=loss.end_ns + by_ns)


def _shift(rows: Rows, by_ns: int, by_ids: int) -> Rows:
    """Each lap has ids of its own, so that nothing links to the lap before."""
    return rows.replace(
        start_ns=rows["start_ns"] + by_ns,
        end_ns=rows["end_ns"] + by_ns,
        id=rows["id"] + np.sign(rows["id"]) * by_ids,
        op_id=rows["op_id"] + np.sign(rows["op_id"]) * by_ids,
        correlation=rows["correlation"] + (rows["correlation"] >= 0) * by_ids,
    )
