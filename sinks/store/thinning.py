"""Leaves exact activities out of the store, when it alone is over the budget. No I/O."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...stream.analysis.incidents.policy import policy_of
from ...stream.model.batch import Batch
from ...stream.model.incident import Incident
from ...stream.model.losses import Ledger, Loss, left_out_in
from ...stream.model.periods import without
from ...stream.model.rows import FOREVER, NO_TIME, Period, Rows
from ...stream.runtime.observers import Observers
from ..files.budget import WriteBudget
from ..files.pace import SECOND
from ..files.stretches import CopyOf, Stretches
from ..files.thinning import Form, Sorted, Thinner

STAGE = "store"
_LONGEST_UNTOLD_NS = 30 * SECOND


class Held(NamedTuple):
    """The times of which the store gets all activities, for a process that has been thinned."""

    periods: list[Period]
    recalled: list[Period]  # those of them whose activities come late, with this batch
    lacks_some: bool  # of this batch's activities

    def has(self, start_ns: int, end_ns: int) -> bool:
        return any(from_ns <= start_ns and end_ns <= to_ns for from_ns, to_ns in self.periods)


@dataclass
class _Untold:
    """What has been left out for good, and is in no loss yet."""

    since_ns: int
    count: int = 0


def _kept_of(incident: Incident) -> Period | None:
    kept = policy_of(incident.type).kept
    return kept(incident.start_ns, incident.end_ns) if kept else None


class StoreThinning:
    def __init__(
        self, budget: WriteBudget, copy_of: CopyOf, ledger: Ledger, observers: Observers
    ) -> None:
        self._budget, self._observers, self._rows = budget, observers, 0
        self._thinner = Thinner(Form(STAGE, False, _kept_of), budget.store, copy_of, ledger)
        self._untold: dict[Stretches, _Untold] = {}

    def pay(self, for_activities: int, for_the_rest: int) -> None:
        self._budget.store.pay(for_activities, self._rows)
        self._budget.store.pay_for_answers(for_the_rest)
        self._rows = 0

    def thin(self, batches: Iterable[Batch], now_s: float) -> Iterator[tuple[Batch, Held | None]]:
        self._budget.advance(now_s)
        for batch in batches:
            if batch.snapshot.origin.is_summarised:
                yield batch, None
            else:
                yield from map(self._joined, self._thinner.sort(batch, now_s))

    def _joined(self, found: Sorted) -> tuple[Batch, Held | None]:
        own, batch = found.own, found.batch
        rows = Rows.concat(piece.rows for piece in found.pieces)
        self._rows += len(rows)
        if own.thinned_ns == FOREVER:
            return replace(batch, rows=rows), None
        if found.left_out:
            self._observers.log_once(
                "the store now has all answers, but exact activities only of some steps and of "
                f"incidents, to write at most {self._budget.mb_per_s:g} MB/s (see --write-mb-per-s)"
            )
        periods = without((period for stretch in own.stretches for period in stretch.whole), ())
        recalled = {piece.stretch for piece in found.pieces if piece.is_recalled}
        late = [period for stretch in recalled for period in stretch.whole]
        held = Held(periods, late, bool(found.left_out))
        losses = *batch.losses, *self._losses(found, periods)
        return replace(batch, rows=rows, losses=losses), held

    def _losses(self, found: Sorted, held: list[Period]) -> list[Loss]:
        """A gap is recorded once no incident can bring any of it back."""
        own, is_final = found.own, found.batch.final
        untold = self._untold.setdefault(own, _Untold(own.thinned_ns))
        untold.count += found.given_up
        is_settled = is_final or (own.is_gapless and not own.passed)
        until_ns = max(own.gone_ns, own.pace.clock_ns if is_settled else NO_TIME)
        if is_final:
            del self._untold[own]
        if not untold.count:
            return []
        gaps = without([(untold.since_ns, until_ns)], held)
        if not is_final and gaps and gaps[-1][1] == until_ns:  # it goes on, and one row will do
            if until_ns - gaps[-1][0] < _LONGEST_UNTOLD_NS:
                return []
        if not gaps and not is_final:
            return []
        losses = left_out_in(gaps or [(until_ns, until_ns)], STAGE, untold.count)
        untold.since_ns, untold.count = until_ns, 0
        return losses
