"""Every type of incident: which detector finds it, and what is done about it.

To add one, write a `Detector` (see out_of_memory.py) and give it a row in `POLICIES`.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ...model.batch import Batch
from ...model.ending import INTERRUPTED
from ...model.incident import Incident, ReportedIncident
from ...model.process import Process
from .base import Detector, DigestDetector
from .hangs import HangDetector
from .leaks import LeakDetector
from .out_of_memory import OutOfMemoryDetector
from .slow.slow_spans import SlowSpanDetector
from .slow.slow_steps import SlowStepDetector
from .slowdowns import SlowdownDetector

_SECOND = 10**9


def _last_seconds(start_ns: int, end_ns: int) -> tuple[int, int]:
    return max(start_ns, end_ns - 15 * _SECOND), end_ns


class Policy(NamedTuple):
    detector: type[Detector] | type[DigestDetector] | None = None
    # Its counter and that one's help. With a detector and none, it is `<type>_incidents_total`.
    metric: tuple[str, str] | None = None
    option: str = ""  # a replay that sets this option judges anew, and does not retell the recorded
    logged_per_minute: int = 1
    saves_recorder: bool = False
    saves_per_minute: int = 1
    # From its start and end in nanoseconds, the stretch whose exact activities the store keeps.
    kept: Callable[[int, int], tuple[int, int]] | None = _last_seconds
    is_shared: bool = False  # by the job's ranks, so that stretch is kept of each
    # It comes with the batch of any rank, and names its own in its text and in `details["rank"]`.
    is_of_job: bool = False
    is_lasting: bool = False  # it goes on until an incident that `ends` it
    ends: str = ""
    replaces_start: bool = False  # it says all that the incident which it ends did
    slows_steps: bool = False  # so none is kept as typical while it lasts
    recurs: bool = False  # so in a list that is too long, it gives way first
    is_listed_by_rank: bool = False  # though several ranks say it at one time
    shared_as: str = ""  # of those that ranks see at one time under this name, one is told
    longest_wait_ns: int = 15 * _SECOND  # for the other ranks to say whether they see it too
    is_in_first_field: bool = False  # of a digest for a hub, which takes no other types there


POLICIES = {
    "slow_step": Policy(
        SlowStepDetector,
        ("slow_steps_total", "Steps far slower than their neighbours."),
        option="slow_step_factor",
        recurs=True,
        saves_recorder=True,
        kept=lambda start, end: (start, end),
        shared_as="stall",
        is_in_first_field=True,
    ),
    "slow_span": Policy(
        SlowSpanDetector,
        ("slow_spans_total", "Annotations far slower than others of their name."),
        option="slow_step_factor",
        recurs=True,
        saves_recorder=True,
        shared_as="stall",
    ),
    "out_of_memory": Policy(
        OutOfMemoryDetector,
        ("out_of_memory_total", "Times that it ran out of GPU memory."),
        saves_recorder=True,
        kept=lambda start, end: (start - 2 * _SECOND, end + _SECOND),
    ),
    "hang": Policy(
        HangDetector,
        ("hangs_total", "Hangs."),
        option="hang_seconds",
        logged_per_minute=8,
        saves_recorder=True,
        kept=lambda start, end: (start - 2 * _SECOND, end),
        is_shared=True,
        is_lasting=True,
        shared_as="hang",
        is_listed_by_rank=True,
        is_in_first_field=True,
    ),
    "hang_ended": Policy(
        ends="hang",
        option="hang_seconds",
        logged_per_minute=8,
        kept=lambda start, end: (start, end + _SECOND),
        is_listed_by_rank=True,
        is_in_first_field=True,
    ),
    "slowdown": Policy(
        SlowdownDetector,
        ("slowdowns_total", "Stretches of steps that stayed slower than usual."),
        kept=lambda start, _: (start - _SECOND, start + 15 * _SECOND),  # it can last for hours
        is_lasting=True,
        slows_steps=True,
        shared_as="slowdown",
    ),
    "slowdown_ended": Policy(ends="slowdown", replaces_start=True, kept=None),
    "leak": Policy(
        LeakDetector,
        ("leaks_total", "Times that its memory grew step after step, and did not level off."),
        is_lasting=True,
        shared_as="leak",
        longest_wait_ns=_SECOND,  # the job may have only seconds left
    ),
    "leak_ended": Policy(ends="leak", kept=None),
    # The tracker finds these, since it has all ranks.
    "crash": Policy(
        metric=("crashes_total", "Crashes of its job that are put down to it, and preemptions."),
        logged_per_minute=8,
        saves_recorder=True,
        saves_per_minute=4,  # as a launcher restarts the job
        kept=lambda start, end: (start - 15 * _SECOND, end + _SECOND),
        is_shared=True,
        is_of_job=True,
    ),
    "straggler": Policy(
        kept=lambda start, end: (start - 2 * _SECOND, end),
        is_shared=True,
        is_of_job=True,
    ),
}


def policy_of(incident_type: str) -> Policy:
    """A file or a store of another release can hold any type."""
    return POLICIES.get(incident_type, Policy())


def is_users_own(incident: Incident) -> bool:
    """A Ctrl-C is recorded, and alarms nobody."""
    return incident.type == "crash" and incident.details.get("cause") == INTERRUPTED


def subject_of(incident: Incident) -> str:
    """Its type, or the one that it ends."""
    return policy_of(incident.type).ends or incident.type


def owner_of(incident: Incident, batch: Batch, known: Iterable[Process]) -> Process:
    """A crash names its process, which may have ended. A straggler names its rank."""
    if not policy_of(incident.type).is_of_job:
        return batch.process
    named = incident.details.get("host"), incident.details.get("pid"), batch.process.job
    if same := [own for own in known if (own.host, own.pid, own.job) == named]:
        return same[-1]
    rank = incident.details.get("rank")
    ranks = (peer for peer, standing in batch.standings.items() if standing.rank == rank)
    return next(ranks, batch.process)


def least_telling_last(incident: ReportedIncident) -> tuple[bool, int]:
    """The order in which a list that is too long is cut."""
    return policy_of(incident.type).recurs, incident.start_ns - incident.end_ns
