"""How many bytes the Chrome traces and the store may still write. No I/O."""

from dataclasses import dataclass

# The store comes first, but it leaves this share, so that there is a Chrome window now and then.
_CHROME_SHARE = 0.05
# In seconds of the whole budget: what a form can save up for one long step, and for nothing.
_CHROME_MOST_S, _STORE_MOST_S = 30, 20
_CHROME_BURST_S, _STORE_BURST_S = 10, 20
# A window of the store costs rows in its table of losses, so those are fewer and longer.
_CHROME_TURN_S, _STORE_TURN_S = 5.0, 15.0
_ROWS_REMEMBERED = 1 << 20
_LEAST_INCIDENT_BYTES = 128e6


@dataclass
class Meter:
    """Counts what a writer's thread has put on the disk, until the event loop takes it."""

    size: int = 0

    def take(self) -> int:
        size, self.size = self.size, 0
        return size


class Account:
    """One form's token bucket. A write is paid for afterwards, so its level can be below 0."""

    def __init__(
        self, rate: float, capacity: float, burst: float, turn_s: float, row_bytes: float
    ) -> None:
        self.rate = rate  # the bytes a second that it gets at the least
        self.capacity, self.level, self._burst = capacity, burst, burst
        self.claimed = 0.0  # of its level, for windows that are to come
        self.turn_s = turn_s  # between two windows
        self._rows = _ROWS_REMEMBERED / 16
        self._bytes = self._rows * row_bytes

    @property
    def row_bytes(self) -> float:
        return self._bytes / self._rows

    @property
    def most(self) -> float:
        return min(self._burst + self.claimed, self.capacity)

    @property
    def is_overdrawn(self) -> bool:
        return self.level < -self.capacity / 2

    @property
    def affords_incident(self) -> bool:
        """Incidents are written on credit. This bounds a job that has nothing else."""
        return self.level > -max(2 * self.capacity, _LEAST_INCIDENT_BYTES)

    def pay(self, size: int, rows: int) -> None:
        self.level -= size
        self._bytes, self._rows = self._bytes + size, self._rows + rows
        if self._rows > _ROWS_REMEMBERED:
            self._bytes, self._rows = self._bytes / 2, self._rows / 2

    def pay_for_answers(self, size: int) -> None:
        """They are never thinned, so under a tiny budget they would run up a debt without end."""
        self.level = max(self.level - size, min(self.level, -self.capacity))


class WriteBudget:
    """What one form has no room to save goes to the other. Use it on one thread."""

    def __init__(self, mb_per_s: float) -> None:
        self.mb_per_s, rate = mb_per_s, mb_per_s * 1e6
        chrome = rate * _CHROME_SHARE, rate * _CHROME_MOST_S, rate * _CHROME_BURST_S
        store = rate * (1 - _CHROME_SHARE), rate * _STORE_MOST_S, rate * _STORE_BURST_S
        self.chrome = Account(*chrome, _CHROME_TURN_S, row_bytes=25)
        self.store = Account(*store, _STORE_TURN_S, row_bytes=6)
        self._now_s: float | None = None

    def advance(self, now_s: float) -> None:
        elapsed_s = 0 if self._now_s is None else now_s - self._now_s
        self._now_s, spare = now_s, 0.0
        for account in (self.store, self.chrome):
            account.level += account.rate * elapsed_s
            spare += max(account.level - account.most, 0)
        for account in (self.store, self.chrome):
            account.level = min(account.level + spare, account.most)
