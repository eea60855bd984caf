"""The lines that close a run, which can outlast the agent that began it."""

import contextlib
import pickle
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import trio

from ...stream.config.settings import Config
from ...stream.model.losses import LEFT_OUT, Ledger, Loss, dropped_text, left_out_text
from ...stream.model.recorded import RecordedProcess
from ...stream.runtime.status import Status
from ...stream.runtime.totals import Totals
from .headlines import Headlines

TOP_KERNELS = 5
_BUSY_SECONDS, _IDLE_SECONDS = 0.2, 1.0  # between checkpoints
# They cost more than the counts, so they are made less often, and in at most this share of time.
_HEADLINES_SECONDS, _HEADLINES_SHARE = 2.0, 0.002


@dataclass
class Figures:
    """What the agents of one run have seen. An agent that replaces a dead one starts from them."""

    delivered_ns: int = 0
    totals: Totals = field(default_factory=Totals)
    files: int = 0
    losses: list[Loss] = field(default_factory=list)
    simulated: bool = False
    headlines: Headlines = field(default_factory=Headlines)


class ClosingSummary:
    def __init__(self, status: Status, finished_files: Callable[[], int]) -> None:
        self._status, self._finished_files = status, finished_files
        self._earlier, self._follows_another = Figures(), False
        self._of_forgotten = Headlines()
        status.recording.before_forgetting = self._keep_headlines

    def _keep_headlines(self, recorded: RecordedProcess) -> None:
        if not recorded.process.helper or recorded.extent.gpus:
            self._of_forgotten += Headlines.of(self._status.recording, [recorded])

    def _headlines(self) -> Headlines:
        recording = self._status.recording
        return self._of_forgotten + Headlines.of(recording, recording.processes())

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
            if before != saved and (began := trio.current_time()) >= due:
                headlines = self._headlines()
                due = began + max(
                    _HEADLINES_SECONDS, (trio.current_time() - began) / _HEADLINES_SHARE
                )
            with contextlib.suppress(OSError):
                draft.write_bytes(pickle.dumps(self._figures(headlines)))
                draft.replace(checkpoint)
                if before != saved:
                    progress_marker.touch()
            await trio.sleep(_IDLE_SECONDS if before == saved else _BUSY_SECONDS)

    def _figures(self, headlines: Headlines) -> Figures:
        status, earlier = self._status, self._earlier
        losses = [
            Loss(lost.stage, lost.reason, lost.count, lost.start_ns or 0, lost.end_ns or 0)
            for lost in status.ledger.listed()
        ]
        losses += [Loss(own.stage, LEFT_OUT, own.count, 0, 0) for own in status.ledger.left_out()]
        return Figures(
            max(earlier.delivered_ns, status.all_delivered_ns),
            earlier.totals + status.totals,
            earlier.files + self._finished_files(),
            earlier.losses + losses,
            earlier.simulated or status.simulated,
            earlier.headlines + headlines,
        )

    def _cause_lines(self) -> Iterator[str]:
        """A straggler has been told as an incident."""
        for name, job in self._status.answers.jobs.items():
            if any(cause.rule != "straggler" for cause in job.replay.causes):
                yield f"in its last minute: {job.summary(name).verdict}"

    def lines(self, config: Config) -> Iterator[str]:
        figures, ledger = self._figures(self._headlines()), Ledger()
        totals = figures.totals
        headlines = figures.headlines
        at_least = "at least " * self._follows_another
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in totals.kinds.most_common(4))
        yield f"{at_least}{totals.activities:,} activities" + (f" ({kinds})" if kinds else "")
        if totals.gpu_work:
            share = 1000 * totals.linked // totals.gpu_work / 10  # down, so that 100% means all
            what = "simulated GPU activities" if figures.simulated else "GPU activities"
            unobserved = f", and {totals.unobserved / totals.gpu_work:.1%} not observed"
            linked = f"{share:g}% of {totals.gpu_work:,} {what} linked to an op"
            yield linked + unobserved * bool(totals.unobserved)
        yield from headlines.kernel_lines(TOP_KERNELS, bool(totals.unobserved))
        if totals.activities:
            counts = totals.incidents.most_common()
            told = ", ".join(f"{count:,} {sort.replace('_', ' ')}" for sort, count in counts)
            yield from headlines.step_lines()
            none = "none" if headlines.steps else "none found, but there were no steps to judge"
            yield f"incidents: {told or none}"
            yield from headlines.idle_lines()
            yield from self._cause_lines()
        yield from headlines.cost_lines(has_gpu=bool(totals.gpu_work))
        for loss in figures.losses:
            ledger.record(loss)
        yield dropped_text(ledger.listed())
        if left_out := ledger.left_out():
            yield left_out_text(left_out)
        if config.writes("store") and totals.activities:
            yield f"to look back, run: kinestream view {shlex.quote(str(config.trace_dir))}"
        if config.writes("chrome"):
            files = f"{figures.files:,} trace file{'s' * (figures.files != 1)}"
            yield f"wrote {files} in {config.trace_dir}"
