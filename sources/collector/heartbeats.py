"""Skips most heartbeats of an idle job, so that it costs the agent little. No I/O."""

from .frames import RawShipment

# Longer than anything waits for a late record, so that no deadline is met late.
QUIET_SECONDS = 6.0
PERIOD_SECONDS = 0.75  # under the agent's own tick, at which silence is counted
_MOST_OPEN_SPANS = 256


class HeartbeatFilter:
    """Passes only some of the shipments that say the same as the one before, but for the time."""

    def __init__(self) -> None:
        self._said: object = None
        self._changed_s = self._passed_s = 0.0

    def passes(self, raw: RawShipment, now_s: float) -> bool:
        said = None
        if len(raw.records) <= _MOST_OPEN_SPANS and not raw.texts and not any(raw.dropped):
            state = raw.oldest_buffer_ns, raw.buffers_done, raw.serial, raw.flags
            said = state, raw.records.tobytes()
        if said is None or said != self._said:
            self._said, self._changed_s = said, now_s
        elif self._changed_s + QUIET_SECONDS < now_s < self._passed_s + PERIOD_SECONDS:
            return False
        self._passed_s = now_s
        return True
