"""Makes one incident of how the ranks of a job have ended."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from ...model import ending as causes
from ...model.calls import IssuedCall
from ...model.ending import KILLS, STOPS, Ending
from ...model.frames import parsed_frame
from ...model.incident import Incident
from ...model.process import Process
from ...model.text import duration_text, ordinal_text, ranks_in_words
from .hang_verdict import ORDER, SIZE, HangVerdict, odd_size_text
from .origins import ABORT, Failure, origin_of

_RANKS_LISTED = 1024


class Evidence(NamedTuple):
    """What else is known of the job."""

    ranks: Mapping[int, Process]
    verdict: HangVerdict = HangVerdict()
    whereabouts: Callable[[int], str] = lambda _: ""
    odd_sizes: Mapping[int, IssuedCall] = {}  # of each rank's last calls
    left: Collection[int] = ()  # that have ended with no failure
    in_doubt: Collection[int] = ()  # that were in NCCL with ranks which are not seen


def describe_crash(failures: list[Failure], job: Evidence) -> tuple[Process, Incident]:
    """Returns it with the process that it is put down to."""
    failures = sorted(failures, key=lambda own: (own.ending.at_ns, own.process.rank))
    first, faults = origin_of(failures)
    culprits, why = _explanation(first, job)
    if not why and not (first.ending.signal == ABORT and first.process.rank in job.in_doubt):
        culprits = [fault.process.rank for fault in faults]
    of_culprit = next((own for own in failures if [own.process.rank] == culprits[:1]), None)
    if of_culprit and of_culprit.ending.cause == first.ending.cause != causes.EXCEPTION:
        first = of_culprit  # of ranks that were ended together
    named = job.ranks.get(culprits[0], first.process) if culprits else first.process
    victims = sorted(job.ranks.keys() - set(culprits)) if culprits else []
    details = _how(first) | _where(of_culprit if culprits else first)
    details |= {"rank": named.rank, "pid": named.pid, "host": named.host, "verdict": why or None}
    details |= {"culprits": sorted(culprits)[:_RANKS_LISTED], "victims": victims[:_RANKS_LISTED]}
    parts = [
        f"{why}; then " * bool(why) + f"rank {first.process.rank} {what_happened(first.ending)}"
    ]
    if not why:
        parts += _the_others(first, failures, culprits)
    if victims:
        parts.append(f"the victim{'s are' if victims[1:] else ' is'} {ranks_in_words(victims)}")
    at_ns = first.ending.at_ns
    return named, Incident("crash", at_ns, at_ns, "; ".join(parts), details)


def _the_others(first: Failure, failures: list[Failure], culprits: list[int]) -> Iterator[str]:
    ending = first.ending
    alike = culprits or (own.process.rank for own in failures if own.ending.cause == ending.cause)
    if not ending.waited and (others := set(alike) - {first.process.rank}):
        yield f"{ranks_in_words(others)} ended in the same way"
    if not culprits and ending.cause not in STOPS:
        yield "which rank began it, if any did, is not known here"


def _explanation(first: Failure, job: Evidence) -> tuple[list[int], str]:
    """The ranks that have made the first one fail, if others have, and how."""
    ending, verdict = first.ending, job.verdict
    is_by_transport = bool(ending.waited) or ending.signal == ABORT
    was_stuck = ending.waited == causes.TIMEOUT or (
        ending.hung_ns and (ending.waited or ending.cause != causes.EXCEPTION)
    )
    if verdict.fault and (was_stuck or (is_by_transport and verdict.fault in (SIZE, ORDER))):
        return list(verdict.culprits), verdict.sentence(job.whereabouts)
    if ending.signal == ABORT and len(job.odd_sizes) == 1:  # and its own last call is lost
        ((rank, call),) = job.odd_sizes.items()
        return [rank], odd_size_text(rank, call)
    if is_by_transport and (left := [rank for rank in verdict.culprits if rank in job.left]):
        return left, f"{ranks_in_words(left)} had ended, while the others went on"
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
    if ending.growth and ending.cause in KILLS:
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
