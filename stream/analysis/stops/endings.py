"""Adds to a process's ending what only its analysis knows."""

from msgspec import structs

from ...model.ending import SIGNAL, TIMEOUT, Ending
from ...model.frames import line_of
from ...model.incident import Incident
from ...model.stacks import ThreadStack
from ..incidents.growth import Growth
from ..incidents.leaks import size_text
from .origins import ABORT

_FRESH_NS = 2 * 10**9  # a stack that was seen earlier says nothing of the end
_WAITING = "collective", "gpu"


def completed(
    ending: Ending,
    last_step: int | None,
    hang: Incident | None,
    stacks: list[ThreadStack],
    growth: Growth | None,
) -> Ending:
    """`hang` is the one that it has not come out of, and its own thread leads the `stacks`."""
    ending = structs.replace(ending, step=None if last_step is None else last_step + 1)
    if not ending.line and stacks and stacks[0].seen_ns > ending.at_ns - _FRESH_NS:
        ending = structs.replace(ending, line=line_of(stacks[0].stack).text, line_is_sampled=True)
    if growth:
        rate, size = size_text(growth.bytes_per_step), size_text(growth.size_bytes)
        ending = structs.replace(ending, growth=f"by {rate} a step, to {size}")
    if hang:
        ending = structs.replace(ending, hung_ns=max(ending.at_ns, hang.end_ns) - hang.start_ns)
        is_aborted = ending.cause == SIGNAL and ending.signal == ABORT
        if is_aborted and hang.details.get("cause") in _WAITING:  # by NCCL's watchdog
            ending = structs.replace(ending, waited=TIMEOUT)
    return ending
