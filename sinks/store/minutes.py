"""What the store keeps of one process's minute. No I/O."""

from collections import defaultdict

import numpy as np

from ...stream.analysis.tables.declarations import STORED, RowKey
from ...stream.analysis.tables.trimming import DigestSum, trim
from ...stream.model.digest import Digest, Standing
from ...stream.model.interruption import Interruption, joined
from ...stream.model.tally import NS, Tally
from ...stream.recording.minutes import Minute
from ...stream.wire.store.summaries import stored_interruptions, stored_tables
from ...stream.wire.store.tables import Readings, StoreTable

_MOST_NAMES, _MOST_READINGS, _MOST_INTERRUPTIONS = 1 << 13, 256, 32
_STARTS_KEPT = 16  # of the names with the most time, and of those with the longest calls


class StoredMinute(Minute):
    """A temporary store has room for all names, and `is_trimmed` false."""

    def __init__(self, start_ns: int, before: Standing, is_trimmed: bool) -> None:
        super().__init__(start_ns, before)
        self.has_news, self._is_trimmed = False, is_trimmed
        self._digests = DigestSum(_MOST_NAMES)
        self._readings = defaultdict[tuple[str, int], list[float]](list)
        self._interruptions: list[Interruption] = []

    def add(self, digest: Digest) -> None:
        super().add(digest)
        self._digests.add({key: tally for key, tally in digest.tables.items() if key[0] in STORED})
        self.has_news = True
        if digest.interruptions:
            found = [*self._interruptions, *digest.interruptions]
            self._interruptions = joined(found, _MOST_INTERRUPTIONS)
        for key, value in digest.readings.items():
            if key in self._readings or len(self._readings) < _MOST_READINGS:
                self._readings[key].append(value)

    def rows(self) -> list[StoreTable]:
        """So far, and without the columns that say whose they are."""
        tables, self.has_news = self._digests.tables, False
        if self._is_trimmed:
            tables = {key: _as_stored(key[0], tally) for key, tally in tables.items()}
        digests, period = stored_tables(tables), {"start_ns": self.start_ns, "end_ns": self.end_ns}
        digests = digests.replace(**{edge: np.full(len(digests), period[edge]) for edge in period})
        interruptions = stored_interruptions(self._interruptions)
        return [digests, self._stored_readings(period), interruptions, self.row()]

    def _stored_readings(self, period: dict[str, int]) -> Readings:
        if not self._readings:
            return Readings()
        (names, devices), values = zip(*self._readings, strict=True), self._readings.values()
        return Readings.of(
            **period,
            name=names,
            device=devices,
            lowest=list(map(min, values)),
            mean=[sum(own) / len(own) for own in values],
            highest=list(map(max, values)),
        )


def _as_stored(table: str, tally: Tally) -> Tally:
    tally = trim(table, tally, STORED[table].stored_names)
    is_long = STORED[table].key is RowKey.NAME and len(tally.names) > 2 * _STARTS_KEPT
    if not is_long or tally.longest is None:
        return tally
    # When each name's longest call began would take as much room as all the rest.
    longest = tally.longest * [1, 0]
    for weights in (tally.values[:, NS], tally.longest[:, 0]):
        at = weights.argsort()[-_STARTS_KEPT:]
        longest[at] = tally.longest[at]
    return tally._replace(longest=longest)
