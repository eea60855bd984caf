"""What a session comes to in a few lines: its steps, its incidents and its idle time."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..analysis.incidents.policy import policy_of
from ..analysis.time.idle import UNOBSERVED, in_words
from ..model.batch import Batch
from ..model.digest import CPU
from ..model.text import duration_text

_MOST_CAUSES = 1024


@dataclass
class Headlines:
    step_times: Counter[int] = field(default_factory=Counter)  # to three digits
    steps: Counter[tuple[str, int]] = field(default_factory=Counter)  # by job and rank
    incidents: Counter[str] = field(default_factory=Counter)
    gpu_idle: Counter[str] = field(default_factory=Counter)
    main_thread: Counter[str] = field(default_factory=Counter)
    _of_helpers: dict[int, Counter[str]] = field(default_factory=dict)  # which may become ranks

    def __add__(self, other: "Headlines") -> "Headlines":
        names = (name for name in vars(self) if name[0] != "_")
        return Headlines(**{name: getattr(self, name) + getattr(other, name) for name in names})

    def add(self, batch: Batch) -> None:
        self.incidents.update(one.type for one in batch.incidents if not policy_of(one.type).ends)
        main_thread = self._of_helpers.pop(batch.process.key, None) or Counter()
        if not batch.process.helper:
            self.main_thread.update(main_thread)
            main_thread = self.main_thread
        elif not batch.final:
            self._of_helpers[batch.process.key] = main_thread
        if not (digest := batch.digest):
            return
        if digest.steps and not batch.process.helper and len(self.steps) < 1 << 16:
            self.steps[batch.process.job, batch.process.rank] += len(digest.steps)
            times = (one.time_ns for one in digest.steps if one.number)
            self.step_times.update(round(ns, 3 - len(str(ns))) for ns in times)
        for (table, device), one in digest.tables.items():
            causes = main_thread if device == CPU else self.gpu_idle
            if table == "startup_idle":
                causes.subtract(one.column())
            elif table in ("idle", "unobserved_idle"):
                for key, time_ns in one.column().items():
                    is_kept = key in causes or len(causes) < _MOST_CAUSES
                    causes[key if is_kept else key.partition(":")[0] + ":"] += time_ns

    def lines(self) -> Iterator[str]:
        if self.steps:
            count, ranks = max(self.steps.values()), len(self.steps)
            each = f" on each of {ranks:,} ranks" * (ranks > 1 and len({*self.steps.values()}) == 1)
            median = f", median {duration_text(self._median_ns())}" if self.step_times else ""
            yield f"{count:,} step{'s' * (count > 1)}{each}{median}"
        told = (
            f"{count:,} {sort.replace('_', ' ')}" for sort, count in self.incidents.most_common()
        )
        yield f"incidents: {', '.join(told) or 'none'}"
        idle = +(self.gpu_idle or self.main_thread)
        by_cause = Counter[str]()
        for key, time_ns in idle.items():
            if not key.startswith(UNOBSERVED):
                by_cause[key.partition(":")[0]] += time_ns
        for cause, time_ns in by_cause.most_common(1):
            what = "GPU idle time" if self.gpu_idle else "the main thread's time"
            words = f"{cause}s" if cause in ("op", "annotation") else in_words(cause)
            yield f"largest cause of {what}: {words}, {time_ns / by_cause.total():.0%} of it"

    def _median_ns(self) -> int:
        left = self.step_times.total() / 2
        for time_ns in sorted(self.step_times):
            if (left := left - self.step_times[time_ns]) <= 0:
                break
        return time_ns
