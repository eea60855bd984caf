"""One thing to fix, and what that would gain."""

from dataclasses import dataclass

from msgspec import UNSET, Struct, UnsetType, field

from ..analysis.time.symptoms import WHOLE
from ..model.digest import Tables
from ..model.frames import PythonFrame
from ..model.tally import Tally
from ..model.text import duration_text
from ..model.verdict import GOOD_FIT
from .describe import NO_NAMES

LEAST_LINE_SHARE = 0.2  # of a symptom, for a line to be its place
LEAST_USUAL_SHARE = 0.1  # of what every job has some of


class Finding(Struct):
    rule: str
    title: str
    saving_ns: int
    evidence: str
    remedy: str
    within: str = ""  # an op, an annotation, a collective or a kernel
    line: PythonFrame | None = None
    at_most: bool = True  # or else the saving is a prediction
    # Only from a replay: the mean step, that with the fix, and how far off it is with no change.
    step_ns: int | None = None
    predicted_step_ns: int | None = None
    replay_error: float | None = None
    # A rule leaves the rest to `findings_of`.
    share: float = 0
    gain: str = ""  # the above, in words
    place: str = ""
    process: int | None = None  # its key; None for a rank that is not among the processes
    rank: int = 0
    ranks: list[int] = field(default_factory=list)  # all that it was found on
    device: int | None = None
    run: int | UnsetType = UNSET

    def predict(self, step_ns: int, share: float, error: float, at_most: bool = False) -> None:
        self.step_ns, self.predicted_step_ns = step_ns, round(step_ns * (1 - share))
        self.replay_error, self.at_most = round(error, 4), at_most or error > GOOD_FIT

    def gain_in_words(self) -> str:
        saving = f"{duration_text(self.saving_ns)}, {self.share:.0%} of the time"
        text = f"up to {saving}" if self.at_most else f"about {saving}"
        if self.step_ns is None or self.predicted_step_ns is None:
            return text
        fixed = f"{'at best ' * self.at_most}{duration_text(self.predicted_step_ns)}"
        fit = f"a replay is {self.replay_error:.1%} off"
        return f"{text}; a step of {duration_text(self.step_ns)} would take {fixed} ({fit})"


@dataclass
class Evidence:
    """One device's tables without start-up. With no GPU, those of the main thread."""

    tables: Tables
    device: int

    def table(self, name: str, device: int | None = None) -> Tally:
        return self.tables.get((name, self.device if device is None else device), NO_NAMES)

    @property
    def whole_ns(self) -> int:
        return self.table("symptoms").column().get(WHOLE, 0)


def share_of(finding: Finding, whole_ns: int) -> float:
    return round(min(finding.saving_ns / max(whole_ns, 1), 1), 4)
