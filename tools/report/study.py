"""What `report` and `diff` are made from, wherever it was read."""

from dataclasses import dataclass, field
from typing import Any

from ...stream.analysis.runs import Run
from ...stream.model.digest import Tables
from ...stream.model.process import Process
from ...stream.wire.store.tables import Minutes, Steps


@dataclass(eq=False)
class Observed:
    """Of one process."""

    tables: Tables = field(default_factory=dict)
    steps: Steps = field(default_factory=Steps)  # none if they are too many to list
    periods: Minutes = field(default_factory=Minutes)  # its steps, or else its minutes
    in_steps: Tables = field(default_factory=dict)  # what `counted_steps` whole steps launched
    counted_steps: int = 0


def ranks_among(processes: dict[Process, Observed]) -> list[Observed]:
    return [one for process, one in processes.items() if not process.helper] or [
        *processes.values()
    ]


@dataclass
class Study:
    processes: dict[Process, Observed]
    runs: list[Run]
    period: tuple[int, int]
    activities: int
    dropped: list[dict[str, Any]]
    incidents: list[dict[str, Any]]
    jobs: list[tuple[Run | None, dict[str, Any]]]
    is_exact: bool = True  # False if it rests on summaries alone

    @property
    def simulated(self) -> bool:
        return any(process.simulated for process in self.processes)

    def of(self, run: Run) -> dict[Process, Observed]:
        members = set(run.processes)
        return {process: found for process, found in self.processes.items() if process in members}
