"""What replaying a job's steps has shown."""

from typing import Literal

from msgspec import Struct

PieceKind = Literal["work", "transfer"]
OF_NO_RANK = ("uneven_work", "gc", "pipeline_bubble")  # rules whose ranks take turns, or are all
NO_OUTLINES = "it has no sampled steps to replay"
GOOD_FIT = 0.1  # a replay that is further off than this gives only upper bounds


class Cause(Struct, frozen=True, omit_defaults=True):
    """A reason why a job is slow."""

    rule: str
    ranks: list[int]  # the one that costs most comes first
    share: float  # of the step, which a fix would save
    evidence: str
    on_gpu: bool = False
    # With work that can be spread or removed: what the other of the two would save.
    other_share: float | None = None
    line: str = ""  # a frame
    kernel: str = ""


class PathPiece(Struct, array_like=True, frozen=True):
    rank: int
    kind: PieceKind
    duration_ns: int


class Replay(Struct, frozen=True):
    steps: int = 0
    matched: int = 0  # collectives and sends in those steps
    step_ns: int = 0  # their mean, as it was measured
    replayed_ns: int = 0  # and with nothing changed
    even_ns: int = 0  # with all work even
    transfer_share: float = 0  # of the step, which transfers that took no time would save
    no_verdict: str = ""  # why
    causes: list[Cause] = []
    critical_path: list[PathPiece] = []  # of a typical step

    @property
    def error(self) -> float:
        return abs(self.replayed_ns / max(self.step_ns, 1) - 1)


class Layout(Struct, frozen=True):
    stages: int
    replicas: int  # the most ranks that one stage has
    ranks: list[list[int]]  # by stage
    group_sizes: list[int]  # of the groups within a stage, such as for data and tensor parallelism
