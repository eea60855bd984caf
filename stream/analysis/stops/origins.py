"""Which of a job's failures came first, and which ranks failed by themselves."""

from typing import NamedTuple

from ...model import ending as causes
from ...model.ending import KILLS, STOPS, Ending
from ...model.process import Process

ABORT = "SIGABRT"  # how NCCL's watchdog ends a rank, and how gloo takes a message that is too long
_LATE_KILL_NS = 2 * 10**9  # after the first failure, when a launcher clears up
_TOGETHER_NS = 10**9
_HEARTBEAT_NS = 100_000_000  # by which the time of a death by a signal is uncertain


class Failure(NamedTuple):
    process: Process
    ending: Ending


def origin_of(failures: list[Failure]) -> tuple[Failure, list[Failure]]:
    """The first, and those that are their ranks' own fault. They are given in order of time.

    It is not simply the earliest: a victim can be quicker to fail than its culprit is to exit.
    """
    if faults := [failure for failure in failures if _is_fault(failure, failures)]:
        first = faults[0]
        alike = [fault for fault in faults if _is_alike(fault.ending, first.ending)]
        is_by_others = first.ending.cause in KILLS or first.ending.signal == ABORT
        return first, [] if is_by_others and len(alike) == len(failures) > 1 else alike
    timeouts = (failure for failure in failures if failure.ending.waited == causes.TIMEOUT)
    known = (failure for failure in failures if not _is_unexplained(failure.ending))
    return next(timeouts, None) or next(known, failures[0]), []


def _is_unexplained(ending: Ending) -> bool:
    return ending.cause == causes.KILLED and not ending.signal


def _is_alike(ending: Ending, first: Ending) -> bool:
    how, first_how = ((own.cause, own.signal, own.exception) for own in (ending, first))
    return how == first_how and (bool(first.exception) or ending.at_ns < first.at_ns + _TOGETHER_NS)


def _is_fault(failure: Failure, failures: list[Failure]) -> bool:
    """A kill may be the launcher's answer to another failure, or to Ctrl-C."""
    ending = failure.ending
    if ending.waited or ending.cause in STOPS:
        return False
    if ending.cause != causes.KILLED:
        return True
    earliest = failures[0].ending
    if ending.signal:
        is_on_request = earliest.cause == causes.INTERRUPTED
        return not is_on_request and ending.at_ns < earliest.at_ns + _LATE_KILL_NS
    return failure is failures[0] and all(
        other.ending.waited or ending.at_ns + _HEARTBEAT_NS < other.ending.at_ns
        for other in failures[1:]
    )
