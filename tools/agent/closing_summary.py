"""The lines that close a run, which can outlast the agent that began it."""

import contextlib
import pickle
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import trio

from ...stream.analysis.budget.bills import Bills
from ...stream.model.losses import Ledger, Loss, dropped_text
from ...stream.runtime.status import Status
from .headlines import Headlines

TOP_KERNELS = 5
_COSTS_SHOWN = 8
_BUSY_SECONDS, _IDLE_SECONDS = 0.2, 1.0  # between checkpoints
_HEADLINES_SECONDS = 2.0  # they cost more than the counts, and are made less often


@dataclass
class Figures:
    """What the agents of one run have seen. An agent that replaces a dead one starts from them."""

    delivered_ns: int = 0
    kinds: Counter[str] = field(default_factory=Counter)
    sums: Counter[str] = field(default_factory=Counter)  # of `Totals`, and the files
    incidents: Counter[str] = field(default_factory=Counter)
    losses: list[Loss] = field(default_factory=list)
    simulated: bool = False
    headlines: Headlines = field(default_factory=Headlines)


class ClosingSummary:
    def __init__(self, status: Status, finished_files: Callable[[], int]) -> None:
        self._status, self._finished_files = status, finished_files
        self._earlier, self._follows_another = Figures(), False

    def take_over(self, checkpoint: Path) -> int:
        """Go on from an agent that has died. Returns the time up to which it had delivered."""
        self._follows_another = True
        with contextlib.suppress(OSError):
            self._earlier = pickle.loads(checkpoint.read_bytes())
        return self._earlier.delivered_ns

    async def keep_saving(self, checkpoint: Path, progress_marker: Path) -> None:
        saved, draft = None, checkpoint.with_suffix(".new")
        headlines, due = Headlines(), 0.0
        while True:
            before, saved = saved, self._status.totals.activities
            if trio.current_time() >= due:
                headlines = Headlines.of(self._status.recording)
                due = trio.current_time() + _HEADLINES_SECONDS
            with contextlib.suppress(OSError):
                draft.write_bytes(pickle.dumps(self._figures(headlines)))
                draft.replace(checkpoint)
                if before != saved:
                    progress_marker.touch()
            await trio.sleep(_IDLE_SECONDS if before == saved else _BUSY_SECONDS)

    def _figures(self, headlines: Headlines) -> Figures:
        status, totals, earlier = self._status, self._status.totals, self._earlier
        kinds = Counter({kind.label: count for kind, count in totals.by_kind.items()})
        sums = Counter(gpu_work=totals.gpu_work, linked=totals.linked)
        sums["unobserved"], sums["files"] = totals.unobserved, self._finished_files()
        ledger = _ledger_of([*earlier.losses, *_losses_in(status.ledger)])
        return Figures(
            max(earlier.delivered_ns, status.all_delivered_ns),
            earlier.kinds + kinds,
            earlier.sums + sums,
            earlier.incidents + totals.incidents,
            _losses_in(ledger),
            earlier.simulated or status.simulated,
            earlier.headlines + headlines,
        )

    def lines(self, trace_dir: Path, has_traces: bool, has_store: bool) -> Iterator[str]:
        figures = self._figures(Headlines.of(self._status.recording))
        sums, at_least = figures.sums, "at least " * self._follows_another
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in figures.kinds.most_common(4))
        yield f"{at_least}{figures.kinds.total():,} activities" + (f" ({kinds})" if kinds else "")
        if gpu_work := sums["gpu_work"]:
            share = 1000 * sums["linked"] // gpu_work / 10  # down, so that 100% means all
            what = "simulated GPU activities" if figures.simulated else "GPU activities"
            unobserved = f", and {sums['unobserved'] / gpu_work:.1%} not observed"
            linked = f"{share:g}% of {gpu_work:,} {what} linked to an op"
            yield linked + unobserved * bool(sums["unobserved"])
        yield from figures.headlines.kernel_lines(TOP_KERNELS, bool(sums["unobserved"]))
        if figures.kinds.total():
            told = (
                f"{count:,} {sort.replace('_', ' ')}"
                for sort, count in figures.incidents.most_common()
            )
            yield from figures.headlines.step_lines()
            yield f"incidents: {', '.join(told) or 'none'}"
            yield from figures.headlines.idle_lines()
        yield from _costs(self._status.bills, has_gpu=bool(gpu_work))
        yield dropped_text(_ledger_of(figures.losses).listed())
        if has_store and figures.kinds.total():
            yield f"to look back, run: kinestream view {shlex.quote(str(trace_dir))}"
        if has_traces:
            yield f"wrote {sums['files']:,} trace file{'s' * (sums['files'] != 1)} in {trace_dir}"


def _costs(bills: Bills, has_gpu: bool) -> Iterator[str]:
    """For each of the processes that paid most. Helpers are left out, unless all are."""
    own = [one for one in bills.items() if not one[0].helper] or list(bills.items())
    own.sort(key=lambda one: -one[1].cost_ns / max(one[1].own_ns, 1))
    for process, bill in own[:_COSTS_SHOWN]:
        coverage = bill.observed_ns / max(bill.period_ns, 1)
        yield (
            f"cost to rank {process.rank}, pid {process.pid}: "
            f"about {bill.cost_ns / max(bill.own_ns, 1):.1%}{', not counting CUPTI' * has_gpu}; "
            f"ops observed {coverage:.1%} of the time"
        )
    if len(own) > _COSTS_SHOWN:
        yield f"and less to {len(own) - _COSTS_SHOWN:,} more processes"


def _losses_in(ledger: Ledger) -> list[Loss]:
    return [
        Loss(one.stage, one.reason, one.count, one.start_ns or 0, one.end_ns or 0)
        for one in ledger.listed()
    ]


def _ledger_of(losses: list[Loss]) -> Ledger:
    ledger = Ledger()
    for loss in losses:
        ledger.record(loss)
    return ledger
