"""Writes the exact activities, a row group at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from ...stream.model.periods import shared, without
from ...stream.model.rows import FOREVER, NO_TIME, Period, Rows
from ...stream.wire.store.activities import to_stored
from ...stream.wire.store.names import StoreFile
from ...stream.wire.store.parquet import RowGroup
from ...stream.wire.store.processes import StoredProcess
from ...stream.wire.store.tables import Activities
from .drafts import Draft, Drafts
from .thinning import Held

GROUP_ROWS = 1 << 15
_MOST_HELD_ROWS = 1 << 17
# A file with fewer is written anew with the next ones, or a quiet job would leave a file every 5 s.
_FEWEST_FILE_ROWS = 1 << 14


@dataclass
class _Share:
    """What one process has in the file that is being made."""

    first_ns: int  # the process's start, as far as that was known when the file was begun
    from_ns: int
    to_ns: int = NO_TIME
    rank: int = 0
    held: list[Rows] = field(default_factory=list)
    held_rows: int = 0
    new_rows: int = 0  # that no published file has
    new_from_ns: int = FOREVER
    whole: list[Period] | None = None  # the times of which it gets all; None unless it is thinned
    recalled: list[Period] = field(default_factory=list)

    def covers(self, start_ns: int) -> list[Period]:
        """`start_ns` is the process's start, as it is known now."""
        covers = [(self.from_ns, self.to_ns)]
        if start_ns < self.first_ns:  # a late record is the first of all
            covers.insert(0, (start_ns, self.first_ns))
        if self.whole is None:
            return covers
        recalled = without(self.recalled, [(self.to_ns, FOREVER)])
        return shared([*covers, *recalled], self.whole)


class ActivityFiles:
    """`on_loss` is told a process, a count, its period and the error."""

    def __init__(
        self, drafts: Drafts, on_loss: Callable[[StoredProcess, int, int, int, OSError], None]
    ) -> None:
        self._drafts, self._on_loss = drafts, on_loss
        self._shares: dict[StoredProcess, _Share] = {}
        self._draft: Draft | None = None
        self._groups: list[RowGroup] = []
        self._small: StoreFile | None = None  # published, and to be written anew

    @property
    def open_bytes(self) -> int:
        return self._draft.size if self._draft else 0

    @property
    def has_news(self) -> bool:
        return any(share.new_rows for share in self._shares.values())

    def add(self, owner: StoredProcess, rank: int, rows: Rows, held: Held | None = None) -> None:
        share = self._shares.setdefault(owner, _Share(owner.start_ns, owner.start_ns))
        share.rank = rank
        if held:
            share.whole = held.periods
            share.recalled += held.recalled
        if not len(rows):
            return
        share.held.append(rows)
        share.held_rows += len(rows)
        share.new_rows += len(rows)
        share.new_from_ns = min(share.new_from_ns, int(rows["end_ns"].min()))
        try:
            if sum(share.held_rows for share in self._shares.values()) >= _MOST_HELD_ROWS:
                self._write(max(self._shares, key=lambda other: self._shares[other].held_rows))
            if share.held_rows >= GROUP_ROWS:
                self._write(owner)
        except OSError as error:
            self._lose(error)

    def _write(self, owner: StoredProcess) -> None:
        share = self._shares[owner]
        rows, share.held, share.held_rows = Rows.concat(share.held), [], 0
        self._draft = self._draft or Draft(self._drafts, Activities)
        group_count = math.ceil(len(rows) / (2 * GROUP_ROWS))  # of about the same size
        for number in range(group_count):
            first, last = len(rows) * number // group_count, len(rows) * (number + 1) // group_count
            stored = to_stored(rows.between(first, last), owner.id, share.rank)
            self._draft.add(stored)
            self._groups.append(row_group_of(stored))

    def commit(self) -> bool:
        """Returns whether it has published a file."""
        shares = self._shares
        if not self.has_news and not any(owner.has_ended for owner in shares):
            return False
        is_small = (
            not self._draft
            and sum(share.held_rows for share in shares.values()) < _FEWEST_FILE_ROWS
        )
        held = {owner: (share.held, share.held_rows) for owner, share in shares.items()}
        try:
            file = self._publish(is_small)
        except OSError as error:
            self._lose(error)
            return False
        self._close_draft()
        if file and is_small and file.end_ns - file.start_ns < 2 * Activities.FILE_NS:
            self._small = file
            for owner, share in shares.items():
                (share.held, share.held_rows), share.new_rows = held[owner], 0
                share.new_from_ns = FOREVER
        else:
            self._start_over()
        return bool(file)

    def _publish(self, is_small: bool) -> StoreFile | None:
        shares = self._shares
        if not self.has_news and all(owner.end_ns <= shares[owner].to_ns for owner in shares):
            return self._small
        for owner, share in shares.items():
            share.to_ns = owner.end_ns
            self._write(owner)
        assert self._draft
        covers = {owner.id: share.covers(owner.start_ns) for owner, share in shares.items()}
        covers = {key: own for key, own in covers.items() if own}
        start_ns = min(
            [
                *(share.from_ns for share in shares.values()),
                *(own[0][0] for own in covers.values()),
                *(group.start_ns for group in self._groups),
            ]
        )
        end_ns = max(share.to_ns for share in shares.values())
        if (file := self._small) is None:
            file = self._drafts.file(Activities, start_ns, start_ns)
        if start_ns < file.start_ns or end_ns > file.end_ns:
            spare_ns = Activities.FILE_NS // 10 * is_small
            file = file._replace(start_ns=min(start_ns, file.start_ns), end_ns=end_ns + spare_ns)
        self._draft.publish(file, self._small, groups=self._groups, covers=covers)
        return file

    def _lose(self, error: OSError) -> None:
        for owner, share in self._shares.items():
            if share.new_rows:
                self._on_loss(owner, share.new_rows, share.new_from_ns, owner.end_ns, error)
        self._close_draft()
        self._start_over()

    def _close_draft(self) -> None:
        if self._draft:
            self._draft.close()
        self._draft, self._groups = None, []

    def _start_over(self) -> None:
        self._small = None
        self._shares = {
            owner: _Share(owner.start_ns, owner.end_ns, whole=share.whole)
            for owner, share in self._shares.items()
            if not owner.has_ended
        }


def row_group_of(stored: Activities) -> RowGroup:
    ends = stored.ends
    times = int(stored["start_ns"].min()), int(ends.min()), int(ends.max())
    return RowGroup(stored["process"][0], *times, len(stored))
