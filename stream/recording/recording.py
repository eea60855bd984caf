"""What can be read of a recording, whether memory or the store holds it."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

from ..analysis.tables.trimming import DigestSum
from ..model.incident import Incident
from ..model.losses import Loss
from ..model.outline import Outline
from ..model.recorded import RecordedProcess
from ..model.rows import Period, Rows
from ..wire.store.tables import Collectives, Interruptions, Minutes, Steps

STORE_STAGES = "store", "sink:store"
DIGESTS_MISSING = "digests_missing"


class Summed(NamedTuple):
    """The digests of a period. They can cover more than was asked for."""

    digests: DigestSum
    lines_period: Period | None = None  # if the tables from stacks are for another


Periods = Mapping[RecordedProcess, Period]


class Recording(Protocol):
    """Each method gives what touches the period of each process, oldest first."""

    damaged: dict[str, Loss]  # the files that it has had to skip so far
    keeps_all_names: bool  # so the sum of a process's digests is exact

    def processes(self) -> list[RecordedProcess]: ...

    def may_cover(self, period: Period) -> bool:
        """False if it is quickly known that activities of this period are missing."""

    def covered(self, recorded: RecordedProcess, period: Period) -> list[Period]:
        """The parts of this period in which none of the activities is missing."""

    def count(self, recorded: RecordedProcess, period: Period) -> int:
        """About how many activities it has."""

    def activities(self, periods: Periods) -> Iterator[tuple[RecordedProcess, Rows]]: ...

    def digests(self, periods: Periods) -> dict[RecordedProcess, Summed]: ...

    def minutes(self, periods: Periods) -> dict[RecordedProcess, Minutes]: ...

    def steps(self, periods: Periods) -> dict[RecordedProcess, Steps]: ...

    def interruptions(self, periods: Periods) -> dict[RecordedProcess, Interruptions]: ...

    def collectives(self, periods: Periods, most: int) -> dict[RecordedProcess, Collectives]:
        """The latest, if there are more than about `most`."""

    def outlines(self, periods: Periods) -> dict[RecordedProcess, list[Outline]]: ...

    def incidents(self, periods: Periods) -> Iterator[tuple[RecordedProcess, Incident]]:
        """Earlier ones too, since a hang can last."""

    def losses(self, periods: Periods) -> list[tuple[RecordedProcess | None, Loss]]:
        """Those of a killed agent have no process, and concern every one."""


def holds_all(recording: Recording, periods: Periods) -> bool:
    """Whether every activity of these periods is still there."""
    return all(map(recording.may_cover, set(periods.values()))) and all(
        not recorded.process.origin.is_summarised
        and (period[0] == period[1] or recording.covered(recorded, period) == [period])
        for recorded, period in periods.items()
    )
