"""Divides each training step into data, forward, backward, optimizer and other.

The host's periods are moved to when the GPU had done their work, so they add up to the step's time.
"""

import numpy as np

from ...columns.intervals import complement, covered_before, intersect, union
from ...columns.memo import of_distinct
from ...columns.table import Array
from ...link.backward import BackwardPasses
from ...link.boundaries import OPTIMIZER_STEP
from ...model.digest import PHASES, Step
from ...model.kinds import Kind
from ...model.rows import NO_ROWS, NO_TIME, Rows
from ..tables.classify import Role

_MOST_ROWS = 1 << 16
_RUN_GAP_NS = 1_000_000  # ops that follow each other more closely belong together
_Periods = tuple[Array, Array]


def _periods(rows: Rows) -> _Periods:
    return union(rows["start_ns"], rows["end_ns"])


def _latest_by(times: Array, limits: Array) -> Array:
    """For each limit, the latest of these times that is not after it."""
    ordered = np.append(NO_TIME, np.sort(times))
    return ordered.take(ordered.searchsorted(limits, "right") - 1)


class StepPhases:
    def __init__(self) -> None:
        self._backward = BackwardPasses()
        # What has come since the last step. `graphs` are the ops that record for a backward pass.
        names = "passes", "calls", "clears", "loads", "syncs", "runs", "graphs", "work"
        self._held = dict.fromkeys(names, NO_ROWS)
        self._last_op = NO_ROWS  # with a sequence number
        # Of the forward passes last observed: their share of the free time, and the longest.
        self._forward: tuple[float, int] | None = None

    def add(self, parts: list[Rows], spans: Rows, work: Rows, open_spans: Rows) -> None:
        """`spans` and `work` are those of the parts, as `sum_activities` gives them."""
        numbered = [part for part in parts if "sequence" in part.columns]
        ops = Rows.concat(
            part.pick(part["sequence"] >= 0, "start_ns", "sequence") for part in numbered
        )
        new = {"work": work.only("launch_ns", "end_ns")}
        new["passes"] = Rows.concat(self._backward.feed(part, open_spans) for part in parts)
        if len(ops):
            # An op's number is that of the next node of the graph, so it rises after each node.
            ops = Rows.concat([self._last_op, ops]).sorted_by("start_ns")
            starts = ops["start_ns"][:-1][np.diff(ops["sequence"]) > 0]
            new["graphs"] = Rows({"start_ns": starts, "end_ns": starts})
            self._last_op = ops.between(len(ops) - 1, len(ops))
            own = spans.pick(spans["kind"] == Kind.CPU_OP.value, "start_ns", "end_ns")
            starts, ends = union(own["start_ns"], own["end_ns"] + _RUN_GAP_NS)
            new["runs"] = Rows({"start_ns": starts, "end_ns": ends})
        if len(spans):
            new |= self._by_role(spans)
        for name, rows in new.items():
            rows = Rows.concat([self._held[name], rows])
            # Every other one is enough to tell how far the GPU had got.
            while len(rows) > _MOST_ROWS:
                rows = rows.take(np.arange(0, len(rows), 2))
            self._held[name] = rows

    @staticmethod
    def _by_role(spans: Rows) -> dict[str, Rows]:
        columns = "start_ns", "end_ns", "tid"
        annotations = spans.where(spans["kind"] == Kind.USER_ANNOTATION.value)

        def named(prefix: str) -> Rows:
            if not len(annotations):
                return NO_ROWS
            names = annotations.held("name")
            is_own = of_distinct(names, lambda name: name.startswith(prefix), np.bool_)
            return annotations.pick(is_own, *columns)

        return {
            "calls": named(OPTIMIZER_STEP),
            "clears": named("Optimizer.zero_grad#"),
            "loads": spans.pick(spans["role"] == Role.LOADING.value, *columns),
            "syncs": spans.pick(spans["role"] == Role.SYNC.value, *columns),
        }

    def finish(self) -> None:
        last = self._backward.feed(NO_ROWS, final=True)
        self._held["passes"] = Rows.concat([self._held["passes"], last])

    def of(self, steps: list[Step], done: list[int], main_tid: int) -> list[dict[str, int]]:
        """`done` has the time at which the GPU finished each. Empty for one with no pass."""
        found: list[dict[str, int]] = [{} for _ in steps]
        if steps and len(passes := self._held["passes"]):
            starts, ends = np.array([(step.start_ns, step.end_ns) for step in steps]).T
            passes = Rows(dict(zip(("start_ns", "end_ns"), _periods(passes), strict=True)))
            at = ends[:-1].searchsorted(passes["start_ns"], "right")
            is_observed = np.array([step.is_full for step in steps]).take(at)
            layers = self._layers(passes, is_observed & (passes["start_ns"] < ends[-1]), main_tid)
            times = self._on_the_gpu(layers, np.array(done), steps)
            has_pass = covered_before(*_periods(passes), ends)
            has_pass = has_pass > covered_before(*_periods(passes), starts)
            for at in np.flatnonzero(has_pass).tolist() if self._forward else ():
                own = {name: int(time_ns[at]) for name, time_ns in times.items()}
                own["other"] = max(steps[at].time_ns - sum(own.values()), 0)
                found[at] = {name: own[name] for name in PHASES}
        if steps:
            self._forget(steps[-1].end_ns)
        return found

    def _layers(self, passes: Rows, is_observed: Array, main_tid: int) -> dict[str, _Periods]:
        """On the host. An earlier one hides the later ones."""
        loads, calls = self._held["loads"], self._held["calls"]
        # An optimizer that takes a closure begins its own work after that one's pass.
        after_ns = np.maximum(calls["start_ns"], _latest_by(passes["end_ns"], calls["end_ns"]))
        optimizer = Rows.concat([calls.replace(start_ns=after_ns), self._held["clears"]])
        return {
            "data": _periods(loads.where(loads["tid"] == main_tid)),
            "backward": _periods(passes),
            "optimizer": _periods(optimizer),
            "forward": union(self._forward_starts(passes, is_observed), passes["start_ns"]),
        }

    def _forward_starts(self, passes: Rows, is_observed: Array) -> Array:
        """At the run of ops that first records a graph. With no ops, by the last that had them."""
        held, until = self._held, passes["start_ns"]
        finished = np.append(passes["end_ns"], held["calls"]["end_ns"])
        graphs = np.append(np.sort(held["graphs"]["start_ns"]), until[-1])
        since = _latest_by(finished, until)
        first = np.minimum(graphs.take(graphs[:-1].searchsorted(since)), until)
        others = np.concatenate([held[name]["end_ns"] for name in ("clears", "loads", "syncs")])
        edges = np.concatenate([finished, others, _periods(held["runs"])[0]])
        latest = _latest_by(edges, first)
        starts = np.where((first < until) & (latest != NO_TIME), latest, first)
        free = _latest_by(np.append(finished, held["loads"]["end_ns"]), until)
        free_ns = until - np.where(free == NO_TIME, starts, free)
        if (known := is_observed & (free_ns > 0)).any():
            lengths = (until - starts)[known]
            self._forward = min(float(np.median(lengths / free_ns[known])), 1), int(lengths.max())
        share, longest_ns = self._forward or (0, 0)
        estimates = until - np.minimum(share * free_ns, 2 * longest_ns).astype(np.int64)
        return np.where(is_observed, starts, estimates)

    def _on_the_gpu(
        self, layers: dict[str, _Periods], done: Array, steps: list[Step]
    ) -> dict[str, Array]:
        work = self._held["work"].sorted_by("launch_ns")
        reach = np.append(NO_TIME, np.maximum.accumulate(work["end_ns"]))
        began = done - [step.time_ns for step in steps]
        times, taken = {}, _periods(NO_ROWS)
        for name, periods in layers.items():
            own = intersect(*periods, *complement(*taken))[:2]
            taken = union(np.append(taken[0], own[0]), np.append(taken[1], own[1]))
            starts, ends = (
                np.maximum(edges, reach.take(work["launch_ns"].searchsorted(edges)))
                for edges in own
            )
            times[name] = covered_before(starts, ends, done) - covered_before(starts, ends, began)
        return times

    def _forget(self, until_ns: int) -> None:
        """What ended a step stays, since the next forward pass is looked for from there."""
        for name, rows in self._held.items():
            if len(rows):
                self._held[name] = rows.where(rows["end_ns"] >= until_ns)
