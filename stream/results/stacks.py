"""What the ranks are doing, as `/stacks` and the details of a hang give it."""

from ..model.frames import PythonFrame
from .records import Record


class ThreadFrames(Record):
    thread: str
    line: PythonFrame
    frames: list[PythonFrame]
    since_ns: int
    seen_ns: int


class RankGroup(Record):
    ranks: list[int]
    count: int
    stuck: bool
    host: str
    pid: int
    threads: list[ThreadFrames]


class JobStacks(Record):
    job: str
    groups: list[RankGroup]
    ranks_without_stacks: list[int]


class Stacks(Record):
    time_ns: int
    jobs: list[JobStacks]
