"""The tables that are summed from the host's counters."""

from collections import Counter

from ...model.host import TIME, WORKERS, State, Time, Workers, records_in
from ...model.kinds import Kind
from ...model.rows import LATEST_NS, Rows
from ...model.tally import COUNT, Tally, tally_of
from .summing import Summing

THROTTLED, OF_WORKERS = "throttled", "workers:"
# The rows of "loader" beside the states. All are times for which a rank waited for batches.
WAITED, RESTARTS = "waited", "restarts"
CORES_SEEN, NO_FREE_CORE = "cores_seen", "no_free_core"
WORKER_COUNT, CORE_COUNT = "workers", "cores"  # that time, multiplied by their number
_FREE_CORE, _FREE_FOR_EACH = 0.5, 0.25  # with the lesser of these, another worker would gain
_MOST_NS = LATEST_NS >> 10  # a hub refuses far more


def _as_tally(times_ns: Counter[str]) -> Tally:
    return tally_of({name: min(time_ns, _MOST_NS) for name, time_ns in times_ns.items()})


def _host_time(counters: Rows) -> Tally:
    times_ns = Counter[str]()
    for _, own in records_in(counters, TIME, Time):
        for name in (State.RUNNING.value, State.CORE.value, State.DISK.value, THROTTLED):
            times_ns[name] += round(getattr(own, name) / 100 * own.period_ns)
    for _, workers in records_in(counters, WORKERS, Workers):
        for state, share in workers.shares.items():
            times_ns[OF_WORKERS + state] += round(share * workers.count * workers.period_ns)
    return _as_tally(times_ns)


def _loader(counters: Rows) -> Tally:
    """Each second's wait is shared out by what the workers did in that second."""
    times_ns, restarts = Counter[str](), 0
    for _, workers in records_in(counters, WORKERS, Workers):
        restarts += workers.restarts
        times_ns.update({WAITED: workers.waited_ns, RESTARTS: workers.restart_ns})
        if workers.count and (wait_ns := workers.waited_ns - workers.restart_ns) > 0:
            weights = {state.value: share for state, share in workers.shares.items()}
            weights |= {WORKER_COUNT: workers.count, CORE_COUNT: workers.cores}
            weights[THROTTLED] = workers.throttled / 100
            if workers.free_cores is not None:
                needed = min(_FREE_CORE, _FREE_FOR_EACH * workers.count)
                weights |= {CORES_SEEN: 1, NO_FREE_CORE: workers.free_cores < needed}
            times_ns.update({name: round(weight * wait_ns) for name, weight in weights.items()})
    found = _as_tally(+times_ns)
    if RESTARTS in found.names:
        found.values[found.names.index(RESTARTS), COUNT] = restarts
    return found


_COUNTERS, _COLUMNS = frozenset({Kind.COUNTER}), ("name", "category", "metadata")
HOST_TIME, LOADER = Summing(_COUNTERS, _COLUMNS, _host_time), Summing(_COUNTERS, _COLUMNS, _loader)
