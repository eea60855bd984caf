"""What a slow DataLoader lacks, from what its workers did while the rank waited for them."""

from typing import NamedTuple

from ..analysis.tables.host import (
    CORE_COUNT,
    CORES_SEEN,
    NO_FREE_CORE,
    RESTARTS,
    THROTTLED,
    WAITED,
    WORKER_COUNT,
)
from ..model.extent import CPU
from ..model.host import State
from ..model.tally import COUNT
from ..model.text import duration_text
from .finding import Evidence

_NO_WORKERS = "_SingleProcessDataLoaderIter"  # in the name of PyTorch's annotation
_WITH_WORKERS = "_MultiProcessingDataLoaderIter"
_LEAST_SEEN = 0.25  # of the time that was lost
_NOTABLE, _MOST = 0.25, 0.5
_PERSIST = "Keep the workers from one epoch to the next, with persistent_workers=True."


class Advice(NamedTuple):
    seen: str  # goes on from the finding's evidence
    remedy: str


_UNKNOWN = Advice(
    "",
    "There are too few readings of the loader's workers to say why. They may be too few, lack "
    "cores, wait for storage or restart each epoch; `kinestream run` tells which for a DataLoader.",
)


def loader_advice(own: Evidence, lost_ns: int) -> Advice:
    if _time_in(own, _NO_WORKERS) > _time_in(own, _WITH_WORKERS):
        return Advice(
            "the DataLoader has no workers, so the training process loads each batch itself",
            "Give the DataLoader workers, with num_workers, and a free core for each.",
        )
    table = own.table("loader", CPU)
    times = table.column()
    waited_ns, restart_ns = times.get(WAITED, 0), times.get(RESTARTS, 0)
    seen_ns = sum(times.get(state, 0) for state in State)
    if restart_ns + seen_ns < _LEAST_SEEN * max(lost_ns, 1):
        return _UNKNOWN
    count = table.column(COUNT).get(RESTARTS, 0)
    restarts = (
        f"the workers were started anew {count:,} time{'s' * (count != 1)}, "
        f"which added {duration_text(restart_ns)} to the wait"
    )
    if restart_ns >= _MOST * waited_ns or not seen_ns:
        return Advice(restarts, _PERSIST)
    seen, remedy = _by_state({name: time_ns / seen_ns for name, time_ns in times.items()})
    if restart_ns >= _NOTABLE * waited_ns:
        return Advice(f"{seen}; {restarts}", f"{remedy} {_PERSIST}")
    return Advice(seen, remedy)


def _time_in(own: Evidence, iterator: str) -> int:
    spans = own.table("spans", CPU).column()
    return sum(time_ns for name, time_ns in spans.items() if iterator in name)


def _by_state(shares: dict[str, float]) -> Advice:
    """`shares` are of the time in which the workers were seen."""
    count = max(round(shares.get(WORKER_COUNT, 0)), 1)
    workers = f"its {count:,} workers" if count > 1 else "its one worker"
    running, core, disk, lock, asleep, polling = (shares.get(state, 0) for state in State)
    if lock >= _NOTABLE:
        return Advice(
            f"{workers} queued for a lock for about {lock:.0%} of that time",
            "The workers take turns at one file, device or lock, so adding any cannot help. Read "
            "from faster storage or from several devices, cache the data, or hold the lock less.",
        )
    if running + core >= max(disk, asleep, polling):
        return _when_computing(workers, shares)
    if disk >= max(asleep, polling):
        return Advice(
            f"{workers} waited for storage for about {disk:.0%} of that time",
            "The storage is slow. Copy the data to a local SSD or into memory, or read fewer and "
            "larger files in order.",
        )
    if asleep >= polling:
        return Advice(
            f"{workers} slept in the middle of a batch for about {asleep:.0%} of that time",
            "Give the DataLoader more workers, if what they wait for can serve several at once. "
            "If it cannot, as with a saturated server, keep a copy of the data nearby.",
        )
    return Advice(
        f"{workers} waited for about {polling:.0%} of that time, for the network or for a task",
        "It is not known which. For remote storage, keep a copy of the data nearby, or fetch more "
        "at once. If batches are uneven or epochs short, raise prefetch_factor or join epochs.",
    )


def _when_computing(workers: str, shares: dict[str, float]) -> Advice:
    running, core = shares.get(State.RUNNING, 0), shares.get(State.CORE, 0)
    count = round(shares.get(CORE_COUNT, 0), 1)
    cores = f"{count:g} core{'s' * (count != 1)}"
    cheaper = "or prepare each sample ahead of time. Adding workers cannot help."
    if (throttled := shares.get(THROTTLED, 0)) >= _MOST:
        return Advice(
            f"{workers} had a quota of {cores}, which ran out in {throttled:.0%} of its periods",
            f"Raise the job's CPU limit to more cores, {cheaper}",
        )
    more_cores = f"Give the workers more cores (see the job's CPUs and their affinity), {cheaper}"
    if core >= _NOTABLE * (running + core):
        seen = f"{workers} had {cores}, and waited for a core for {core:.0%} of that time"
        return Advice(seen, more_cores)
    computed = f"{workers} computed for {running:.0%} of that time"
    if not shares.get(CORES_SEEN):
        return Advice(computed, "If cores are free, which is not known, add workers.")
    if shares.get(NO_FREE_CORE, 0) >= _MOST * shares[CORES_SEEN]:
        return Advice(f"{computed}, on {cores} with none free", more_cores)
    return Advice(
        f"{computed}, and cores were free",
        "Give the DataLoader more workers, or prepare each sample ahead of time.",
    )
