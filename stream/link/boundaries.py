"""What can end a step: the job's own annotations, marks, optimizers and backward passes."""

import re
from enum import IntEnum
from typing import NamedTuple

STEP_MARK, MODEL_STEP_MARK = "kinestream.step", "kinestream.model_step"
BACKWARD, CELL_MARK, OPTIMIZER_STEP = "kinestream.backward", "kinestream.cell", "Optimizer.step#"
# In the metadata of a backward pass: it is `torch.autograd.grad`'s, and no optimizer has been made.
RETURNS_GRADIENTS, WITHOUT_OPTIMIZER = b'"Returns gradients":true', b'"Without optimizer":true'
_STEP_NAME = re.compile(r"ProfilerStep#([0-9]{1,18})")


class Sort(IntEnum):
    """In rising order of authority."""

    NONE = 0
    CELL = 1  # which begins a step, and ends none
    MODEL = 2
    BACKWARD = 3
    OPTIMIZER = 4
    MARK = 5
    PROFILER = 6


class Source(NamedTuple):
    sort: int = Sort.NONE
    name: str = ""  # how the names of its boundaries begin
    optimizer: int = 0


class Boundary(NamedTuple):
    source: Source
    start_ns: int
    end_ns: int
    number: int = -1
    call_ns: int = 0  # of a marked function
    follows_gap: bool = False  # the one before it may have gone unseen
    metadata: bytes = b""


_MARKS = {
    STEP_MARK: Sort.MARK,
    MODEL_STEP_MARK: Sort.MODEL,
    BACKWARD: Sort.BACKWARD,
    CELL_MARK: Sort.CELL,
}
_BEGINNINGS = "ProfilerStep#", OPTIMIZER_STEP, *_MARKS


def number_in(name: str) -> int:
    found = _STEP_NAME.fullmatch(name)
    return int(found[1]) if found else -1


def sort_of(name: str) -> int:
    if not name.startswith(_BEGINNINGS):  # cheaper than a cache, if names are always new
        return Sort.NONE
    if name.startswith(OPTIMIZER_STEP):
        return Sort.OPTIMIZER
    return _MARKS.get(name, Sort.PROFILER if number_in(name) >= 0 else Sort.NONE)
