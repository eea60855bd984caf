"""Idle time by line of code. Stacks come seconds late, so it holds the waits until they have."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ...columns.intervals import complement, groups, intersect, union
from ...columns.memo import factorize
from ...columns.table import Array
from ...model.digest import Tables
from ...model.extent import CPU
from ...model.frames import line_key, parsed_frame
from ...model.process import Process
from ...model.rows import FOREVER, NO_ROWS, NO_TIME, Rows
from ...model.stacks import THREAD_LANES, WORKER, WORKER_LANES, samples_in, traced_calls_in
from ...model.tally import NS, OTHER, Tally, merge, tally, tally_of
from ..time.account import DeviceAccount
from ..time.idle import CAUSES
from ..time.symptoms import SYMPTOMS
from .stack_times import by_lane, during, filled_from, stacks_of_calls, within

MAX_ROWS = 1 << 18
# Sample times are good to about half a millisecond, so shorter waits are not told apart.
_SHORTEST_NS = 1_000_000
_WHOLE_NS = 10**9  # a wait is not cut before it is long enough to be sure of a sample
_LOADING = list(CAUSES).index("data_loading")


class StretchLines(NamedTuple):
    summed: Tally  # over the devices, as in every table
    once: Tally  # on the clock: devices that wait for one line wait at one time
    workers: Tally


class Attributed(NamedTuple):
    """Periods, each with a stack as its `name`."""

    idle: dict[int, Rows]  # by device
    workers: Rows  # what they did while the process waited for data
    wall: Rows  # of every thread, under that thread's name
    blamed: dict[str, Rows]  # by symptom
    main: Rows  # of the main thread, in order

    def tables(self) -> Tables:
        tables = {("stacks", CPU): _summed(self.wall)}
        tables["worker_lines", CPU] = _summed(self.workers).renamed(line_key.__getitem__)
        tables["symptom_lines", CPU] = self._symptom_lines()
        for device, own in self.idle.items():
            tables["idle_stacks", device] = stacks = _summed(own)
            tables["lines", device] = stacks.renamed(line_key.__getitem__)
        return {key: one for key, one in tables.items() if one.names}

    def _symptom_lines(self) -> Tally:
        parts = [tally_of({})]
        for symptom, own in self.blamed.items():
            lines = by_line(_summed(own).renamed(line_key.__getitem__))
            parts.append(lines._replace(names=[f"{symptom}\n{line}" for line in lines.names]))
        return merge(parts)

    def lines_by_stretch(self, edges: Array, earlier: Tally) -> tuple[list[str], Array]:
        """The user's lines, and their idle time from edge to edge. The first has `earlier` too."""
        numbers = {line: at for at, line in enumerate(earlier.names)}
        cells = [(np.zeros(len(numbers), int), np.arange(len(numbers)), earlier.values[:, NS])]
        for own in self.idle.values():
            stacks, index = factorize(own["name"])
            lines = (line_key[stack].partition("\n")[0] for stack in stacks)
            line = np.array([numbers.setdefault(text, len(numbers)) for text in lines], int)
            starts, ends, stretch = intersect(own["start_ns"], own["end_ns"], edges[:-1], edges[1:])
            order = own["start_ns"].argsort()
            at = order.take(own["start_ns"].take(order).searchsorted(starts, "right") - 1)
            cells.append((stretch, line.take(index.take(at)), ends - starts))
        times = np.zeros((len(edges) - 1, len(numbers)), np.int64)
        for stretches, columns, durations in cells:
            np.add.at(times, (stretches, columns), durations)
        return list(numbers), times

    def lines_between(self, from_ns: int, to_ns: int) -> StretchLines:
        summed, once = Counter[str](), Counter[str]()
        for own in self.idle.values():
            times = Counter(_summed(own, from_ns, to_ns).renamed(line_key.__getitem__).column())
            summed += times
            once |= times
        workers = _summed(self.workers, from_ns, to_ns).renamed(line_key.__getitem__)
        return StretchLines(tally_of(summed), tally_of(once), workers)


def _summed(periods: Rows, from_ns: int = NO_TIME, to_ns: int = FOREVER) -> Tally:
    """Waits are nothing to count, so only the times are kept."""
    periods = periods.where((periods["end_ns"] > from_ns) & (periods["start_ns"] < to_ns))
    times = np.minimum(periods["end_ns"], to_ns) - np.maximum(periods["start_ns"], from_ns)
    found = tally(periods["name"], times)
    return Tally(found.names, found.values * [0, 1])


class Lines:
    """Of one process, or of its part from `cut_ns` on."""

    def __init__(self, process: Process, cut_ns: int) -> None:
        self._process, self._cut_ns = process, cut_ns
        self._samples = self._calls = NO_ROWS
        self._waits: dict[
            int, list[Rows]
        ] = {}  # by device: each with the thread that it waited for
        self._causes: dict[int, list[Rows]] = {}
        self._blamed: list[Rows] = []  # each with its place in SYMPTOMS as `id`
        self._latest: dict[tuple[int, ...], str] = {}  # the stack of each sort of wait

    @property
    def has_stacks(self) -> bool:
        return bool(len(self._samples) or len(self._calls))

    @property
    def is_full(self) -> bool:
        return sum(len(part) for own in self._waits.values() for part in own) > MAX_ROWS

    def add(self, parts: list[Rows]) -> None:
        self._samples = Rows.concat([self._samples, *map(samples_in, parts)])
        self._calls = Rows.concat([self._calls, *map(traced_calls_in, parts)])

    def add_gaps(self, account: DeviceAccount) -> None:
        """From its launch on, a gap is no longer the host's doing."""
        device, _, gaps, _, explanation, symptoms = account
        ends = np.minimum(gaps["end_ns"], gaps["launch_ns"])
        waits = gaps.only("start_ns", "tid").replace(end_ns=ends)
        waits = waits.where((ends > gaps["start_ns"]) & (gaps["tid"] != 0))
        self._waits.setdefault(device, []).append(waits)
        self._causes.setdefault(device, []).append(explanation.longer_than(_SHORTEST_NS))
        for one in symptoms.notable():
            starts, ends = one.blamed or (one.starts, one.ends)
            numbers = np.full(len(starts), SYMPTOMS.index(one.name))
            self._blamed.append(Rows({"start_ns": starts, "end_ns": ends, "id": numbers}))

    def between_waits(self, time_ns: int) -> int:
        """This time, or the start of a young wait that it would cut."""
        causes = Rows.concat(_joined(Rows.concat(own), "id") for own in self._causes.values())
        starts = causes["start_ns"][causes["end_ns"] >= time_ns]
        return int(starts[starts > time_ns - _WHOLE_NS].min(initial=time_ns))

    def forget_earlier(self) -> None:
        """Let no wait take the stack of one before now."""
        self._latest.clear()

    def take(
        self, from_ns: int, to_ns: int, main_tid: int, open_calls: Rows = NO_ROWS
    ) -> Attributed:
        """Give the waits of this period their stacks, and forget all that has ended by then."""
        if len(open_calls):
            open_calls = open_calls.replace(end_ns=np.full(len(open_calls), FOREVER))
        calls = stacks_of_calls(Rows.concat([self._calls, open_calls]))
        lanes = by_lane(Rows.concat([self._samples, calls]))
        idle, loading = {}, []
        for device in self._waits:
            waits = _take_until(self._waits[device], "tid", to_ns)
            causes = _take_until(self._causes[device], "id", to_ns)
            if lanes and len(waits):
                found = Rows.concat(self._attribute(device, waits, causes, lanes, main_tid))
                idle[device] = _since(found, from_ns)
                loading.append(causes.where(causes["id"] == _LOADING))
        waiting = _since(Rows.concat(loading), from_ns)
        waited = union(waiting["start_ns"], waiting["end_ns"])
        workers = (within(own, *waited) for lane, own in lanes.items() if lane >= WORKER_LANES)
        period = np.array([from_ns]), np.array([to_ns])
        wall = (self._under_thread(lane, within(own, *period)) for lane, own in lanes.items())
        main = lanes.get(THREAD_LANES + main_tid, NO_ROWS)
        blamed = self._blame(main, from_ns, to_ns)
        self._samples, self._calls = (_later(own, to_ns) for own in (self._samples, self._calls))
        return Attributed(
            idle, Rows.concat(workers), Rows.concat(wall), blamed, within(main, *period)
        )

    def _blame(self, stacks: Rows, from_ns: int, to_ns: int) -> dict[str, Rows]:
        periods = _take_until(self._blamed, "id", to_ns) if self._blamed else NO_ROWS
        return {
            SYMPTOMS[number]: _since(
                during(stacks, periods["start_ns"].take(at), periods["end_ns"].take(at), None),
                from_ns,
            )
            for number, at in groups(periods["id"])
        }

    def _attribute(
        self, device: int, waits: Rows, causes: Rows, lanes: Mapping[int, Rows], main_tid: int
    ) -> Iterator[Rows]:
        main = lanes.get(THREAD_LANES + main_tid, NO_ROWS)
        if len(self._latest) > 1024:
            self._latest.clear()
        for tid, at in groups(waits["tid"]):
            # Autograd's threads have no stack between hooks, and work for the main thread.
            own = lanes.get(THREAD_LANES + tid, NO_ROWS)
            stacks = main if tid == main_tid else filled_from(own, main)
            for sort, (starts, ends) in _alike(waits.take(at), causes):
                key = device, tid, *sort
                if len(found := during(stacks, starts, ends, self._latest.get(key), self._cut_ns)):
                    self._latest[key] = found["name"][-1]
                    yield found

    def _under_thread(self, lane: int, stacks: Rows) -> Rows:
        root = thread_name(self._process, lane)
        rooted = {stack: f"{root}\n{stack}" for stack in set(stacks["name"].tolist())}
        return stacks.replace(name=np.array([rooted[one] for one in stacks["name"]], object))


def thread_name(process: Process, lane: int) -> str:
    if lane >= WORKER_LANES:
        return WORKER
    tid, names = lane - THREAD_LANES, process.thread_names
    name, is_named, _ = names.get((process.pid, lane), "").rpartition(" stack")
    name = name if is_named else names.get((process.pid, tid), "")
    return parsed_frame[name or f"thread {tid}"].text


def _alike(waits: Rows, causes: Rows) -> Iterator[tuple[tuple[int, ...], tuple[Array, Array]]]:
    """Waits by cause and length. Each sort's total is then exact, however few the samples."""
    own = waits["start_ns"], waits["end_ns"]
    yield (), intersect(*own, *complement(*union(causes["start_ns"], causes["end_ns"])))[:2]
    for cause, at in groups(causes["id"]):
        starts, ends, _ = intersect(*own, causes["start_ns"].take(at), causes["end_ns"].take(at))
        for size, same in groups(np.frexp(ends - starts)[1] // 2):
            yield (cause, size), (starts.take(same), ends.take(same))


def _joined(rows: Rows, key: str) -> Rows:
    """With those of one key that touch made one, since each digest cuts them."""
    parts = []
    for value, at in groups(rows[key]):
        starts, ends = union(rows["start_ns"].take(at), rows["end_ns"].take(at))
        parts.append(Rows({"start_ns": starts, "end_ns": ends, key: np.full(len(ends), value)}))
    return Rows.concat(parts)


def _take_until(parts: list[Rows], key: str, until_ns: int) -> Rows:
    """What may go on stays in `parts`, with its start."""
    rows = _joined(Rows.concat(parts), key)
    parts[:] = [rows.where(rows["end_ns"] >= until_ns)]
    rows = rows.where(rows["start_ns"] < until_ns)
    return rows.replace(end_ns=np.minimum(rows["end_ns"], until_ns))


def _since(rows: Rows, from_ns: int) -> Rows:
    rows = rows.where(rows["end_ns"] > from_ns)
    return rows.replace(start_ns=np.maximum(rows["start_ns"], from_ns))


def _later(rows: Rows, until_ns: int) -> Rows:
    rows = rows.where(rows["end_ns"] > until_ns)
    return rows.between(len(rows) - MAX_ROWS, len(rows)) if len(rows) > MAX_ROWS else rows


def by_line(lines: Tally) -> Tally:
    """A table of lines, without their innermost frames."""
    return lines.renamed(lambda key: key.partition("\n")[0])


def heaviest_line(*tables: Tally) -> tuple[str, int]:
    """Its frame and its time; empty if there is none."""
    times = by_line(merge(tables)).column()
    times.pop(OTHER, None)
    return max(times.items(), key=lambda one: one[1], default=("", 0))
