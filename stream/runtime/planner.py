"""Decides how much of one process's ops is observed, and has its collector told."""

from ..analysis.budget.cost import Cost
from ..analysis.budget.first_minute import FirstMinute, SharedMinute
from ..analysis.budget.plans import Budget
from ..model.batch import Shipment
from ..model.digest import Digest
from ..model.process import Process
from ..model.sampling import Plan, is_stretch
from .control import Control
from .observers import Observers


class Planner:
    def __init__(
        self, process: Process, percent: float, control: Control, observers: Observers
    ) -> None:
        self._process, self._percent = process, percent
        self._control, self._observers = control, observers
        has_minute = control.standing.has_first_minute
        self._minute = FirstMinute(percent / 100) if has_minute else None
        self._budget = None if has_minute else Budget(percent / 100)
        self._shared: SharedMinute | None = None  # held, so that it lasts as long as its job

    def see(self, shipment: Shipment, is_paused: bool) -> None:
        if not self._minute:
            return
        self._shared = self._control.minutes.setdefault(self._process.job, SharedMinute())
        if is_paused:
            self._minute.skip(shipment.steady_ns)
            self._shared.skip(shipment.steady_ns)
        # Sampled before we have asked: under an earlier agent, or since the fork that made it.
        if self._process not in self._control.plans and is_stretch(shipment.rows).any():
            self._minute, self._shared.is_over = None, True
            self._start_budget()

    def update(
        self, digest: Digest, now_ns: int, cost: Cost | None, step_end: str, is_behind: bool
    ) -> None:
        """`is_behind` says that the agent is not keeping up."""
        if self._minute and self._shared:
            self._minute.add(digest, now_ns, self._shared, self._process.helper)
            if self._minute.is_over and not self._budget:
                self._start_budget()
                self._announce()
                return  # so that nothing of the minute is paid back
            if self._budget and not self._minute.is_over:  # all that was start-up after all
                self._budget = None
                self._control.set_plan(self._process, Plan())
        # A capture is asked for, and is not paid for out of the budget.
        if self._budget and cost and not self._control.is_capturing:
            self._budget.update(cost, digest.steps, step_end, is_behind)
            self._control.set_plan(self._process, self._budget.plan)

    def _start_budget(self) -> None:
        """It first observes some whole steps, from which the estimates learn."""
        self._budget = Budget(self._percent / 100)
        self._control.set_plan(self._process, self._budget.plan)

    def _announce(self) -> None:
        if not self._process.helper and self._control.standing.samples_ops:
            job = self._process.job
            text = (
                f"the first minute{f' of job {job}' * bool(job)} is over, so ops are now sampled "
                f"to cost at most about {self._percent:g}%; `--budget none` records every op"
            )
            self._observers.log_once(text, key=("first minute", job))
