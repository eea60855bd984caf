"""Makes one incident of how the ranks of a job have ended."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from ...model import ending as causes
from ...model.calls import IssuedCall
from ...model.ending import STOPS, Ending
from ...model.frames import parsed_frame
from ...model.incident import Incident
from ...model.process import Process
from ...model.text import duration_text, ordinal_text, ranks_in_words
from .hang_verdict import ORDER, SIZE, HangVerdict, odd_size_text

_RANKS_LISTED = 1024
_LATE_KILL_NS = 2 * 10**9  # after the first failure, when a launcher clears up
_KILLS = causes.KILLED, causes.OUT_OF_MEMORY
_ABORT = "SIGABRT"  # which is also how gloo takes a message that is too long


class Failure(NamedTuple):
    process: Process
    ending: Ending


class Evidence(NamedTuple):
    """What else is known of the job."""

    ranks: Mapping[int, Process]
    verdict: HangVerdict = HangVerdict()
    odd_sizes: Mapping[int, IssuedCall] = {}
    whereabouts: Callable[[int], str] = lambda _: ""


def describe_crash(failures: list[Failure], job: Evidence) -> tuple[Process, Incident]:
    """Returns it with the process that it is put down to."""
    failures = sorted(failures, key=lambda own: (own.ending.at_ns, own.process.rank))
    first = _origin(failures)
    culprits, why = _explanation(first, job)
    if not (why or first.ending.waited or first.ending.cause in STOPS):
        culprits = [first.process.rank]
    of_culprit = next((own for own in failures if [own.process.rank] == culprits[:1]), None)
    if of_culprit and of_culprit.ending.cause == first.ending.cause != causes.EXCEPTION:
        first = of_culprit  # of ranks that were ended together
    named = job.ranks.get(culprits[0], first.process) if culprits else first.process
    victims = sorted(job.ranks.keys() - set(culprits)) if culprits else []
    details = _how(first) | _where(of_culprit if culprits else first)
    details |= {"rank": named.rank, "pid": named.pid, "host": named.host, "verdict": why or None}
    details |= {"culprits": culprits[:_RANKS_LISTED], "victims": victims[:_RANKS_LISTED]}
    text = f"{why}; then " * bool(why) + f"rank {first.process.rank} {what_happened(first.ending)}"
    text += _the_others(first, failures, victims, is_explained=bool(why))
    return named, Incident("crash", first.ending.at_ns, first.ending.at_ns, text, details)


def _the_others(
    first: Failure, failures: list[Failure], victims: list[int], is_explained: bool
) -> str:
    if victims:
        return f"; the victim{'s are' if victims[1:] else ' is'} {ranks_in_words(victims)}"
    if first.ending.waited and not is_explained:
        return "; that follows from another rank, and which one is not known here"
    alike = {own.process.rank for own in failures if own.ending.cause == first.ending.cause}
    if first.ending.cause in STOPS and (others := alike - {first.process.rank}):
        return f"; so {'were' if len(others) > 1 else 'was'} {ranks_in_words(others)}"
    return ""


def _origin(failures: list[Failure]) -> Failure:
    """Not simply the earliest: a victim can be quicker to fail than its culprit is to exit."""
    kills_until_ns = failures[0].ending.at_ns + _LATE_KILL_NS
    own = [failure for failure in failures if not failure.ending.waited]
    faults = [
        failure
        for failure in own
        if failure.ending.cause not in STOPS
        and (failure.ending.cause != causes.KILLED or failure.ending.at_ns < kills_until_ns)
    ]
    if faults:  # an end of which nothing is known may be the launcher's doing
        return min(faults, key=lambda fault: _is_unexplained(fault.ending))
    timeouts = (failure for failure in failures if failure.ending.waited == causes.TIMEOUT)
    return next(timeouts, failures[0])


def _is_unexplained(ending: Ending) -> bool:
    return ending.cause in _KILLS and not ending.signal


def _explanation(first: Failure, job: Evidence) -> tuple[list[int], str]:
    """The ranks that have made the first one fail, if others have, and how."""
    ending, verdict = first.ending, job.verdict
    is_by_transport = bool(ending.waited) or ending.signal == _ABORT
    was_stuck = ending.waited == causes.TIMEOUT or (
        ending.hung_ns and (ending.waited or ending.cause != causes.EXCEPTION)
    )
    if verdict.fault and (was_stuck or (is_by_transport and verdict.fault in (SIZE, ORDER))):
        return list(verdict.culprits), verdict.sentence(job.whereabouts)
    if is_by_transport and len(job.odd_sizes) == 1:
        ((rank, call),) = job.odd_sizes.items()
        return [rank], odd_size_text(rank, call)
    return [], ""


def what_happened(ending: Ending) -> str:
    """What follows "rank 2" in a sentence."""
    deed = {
        causes.EXCEPTION: f"raised {ending.exception}",
        causes.SIGNAL: f"died of {ending.signal}",
        causes.EXIT: f"exited with status {ending.status}",
        causes.OUT_OF_MEMORY: "was killed by the kernel for want of memory",
        causes.PREEMPTED: f"was told to stop by {ending.signal}"
        + ", as in a preemption" * (not ending.hung_ns),
        causes.INTERRUPTED: "was interrupted by Ctrl-C",
    }.get(ending.cause, "was killed" if ending.signal else "was killed or crashed in native code")
    if ending.growth and ending.cause in _KILLS:
        deed += f" while its memory was growing {ending.growth}"
    elif ending.cause == causes.KILLED and ending.signal:
        deed += f" by {ending.signal}"
    parts = [deed]
    if ending.line:
        seen = "last seen at" if ending.line_is_sampled else "at"
        parts.append(f"{seen} {parsed_frame[ending.line].in_words}")
    if ending.step is not None:
        parts.append(f"in step {ending.step} (its {ordinal_text(ending.step + 1)})")
    if ending.hung_ns:
        parts.append(f"after a hang of {duration_text(ending.hung_ns)}")
    return ", ".join(parts)


def _how(first: Failure) -> dict[str, Any]:
    ending = first.ending
    return {
        "cause": ending.cause,
        "first_failed": first.process.rank,
        "exception": ending.exception or None,
        "signal": ending.signal or None,
        "status": ending.status,
        "hung_ns": ending.hung_ns,
    }


def _where(failure: Failure | None) -> dict[str, Any]:
    ending = failure.ending if failure else None
    return {
        "line": parsed_frame[ending.line].as_data() if ending and ending.line else None,
        "line_is_sampled": bool(ending and ending.line_is_sampled),
        "step": ending.step if ending else None,
    }


def is_settled(failures: Collection[Failure]) -> bool:
    """Whether one of these can have begun it, so that no other is worth a long wait."""
    return any(not failure.ending.waited for failure in failures)
