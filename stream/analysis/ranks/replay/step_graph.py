"""The sampled steps of all ranks as one graph, which can be replayed with other durations.

A rank reaches a call after its own time. A call ends at its last member's arrival plus its
transfer, which is the shortest member's duration. So no two clocks are ever compared.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ....columns.loops import Graph, group_rows
from ....columns.memo import factorize
from ....columns.table import Array
from ....model.outline import STEP_ROW, Outline
from ....model.tally import sum_by, tally
from ....model.verdict import PathPiece, PieceKind
from ...tables.classify import SYNCHRONISING

_MOST_UNMATCHED = 0.1  # of the time, in calls whose other members are not known
_MOST_PIECES = 96
_KINDS: tuple[PieceKind, ...] = ("transfer", "work")
_BOTH_WAYS = np.array("sendrecv", object)
_PROMPT_NS = 50_000
_LONGEST = np.iinfo(np.int64).max


class NoVerdictError(Exception):
    """Its text says why, for the user."""


class Times(NamedTuple):
    """What a what-if can change. The first three are for each row, and the last for each match."""

    compute: Array
    host: Array
    gc: Array
    transfer: Array

    @property
    def own(self) -> Array:
        return np.asarray(self.compute + self.host + self.gc)


def numbered(*keys: Array) -> Array:
    """The same number for rows that are equal in all these whole numbers, counting from 0."""
    index = np.zeros(len(keys[0]), np.int64)
    for key in keys:
        index = group_rows(index << 32 | group_rows(key)[1])[1].astype(np.int64)
    return index


def quantile_by(index: Array, values: Array, share: float = 0.5) -> Array:
    """For each number in `index`, which must skip none. Between two values it takes the lower."""
    counts, ordered = np.bincount(index), values.take(np.lexsort((values, index)))
    return np.asarray(ordered[counts.cumsum() - counts + ((counts - 1) * share).astype(np.int64)])


def _extreme_by(pick: np.ufunc, index: Array, values: Array, size: int) -> Array:
    found = np.full(size, _LONGEST if pick is np.minimum else -_LONGEST)
    pick.at(found, index, values)
    return found


def _codes(texts: Array) -> tuple[list[str], Array]:
    distinct, index = factorize(texts)
    codes: dict[str, int] = {}
    own = np.array([codes.setdefault(text, len(codes)) for text in distinct])
    return list(codes), own.take(index)


class StepGraph:
    """Every rank must have the same steps, and the same number of rows in each of its own."""

    def __init__(self, outlines: Mapping[int, Sequence[Outline]]) -> None:
        self.ranks = sorted(outlines)
        self.steps = len(outlines[self.ranks[0]])
        self.rows = rows = Outline.concat(step for rank in self.ranks for step in outlines[rank])
        self.lengths = np.array([len(outlines[rank][0]) for rank in self.ranks])  # of one step
        self.firsts = np.append(0, (self.lengths * self.steps).cumsum())  # each rank's row
        self.owner = np.arange(len(self.ranks)).repeat(self.lengths * self.steps)
        names, self.name = _codes(rows["name"])
        self.channels, self.channel = _codes(rows["channel"])
        self._is_named = {name: self.name == code for code, name in enumerate(names)}
        self.heads = np.flatnonzero(self.is_named(STEP_ROW))
        self.step_times = rows["duration_ns"].take(self.heads).reshape(-1, self.steps)
        self._match()
        parts = rows["compute_ns"], rows["host_ns"], rows["gc_ns"], self._transfers()
        self.times = Times(*(part.astype(float) for part in parts))
        self._connect()

    def is_named(self, *names: str) -> Array:
        masks = [self._is_named[name] for name in names if name in self._is_named]
        return np.asarray(np.any(masks, axis=0)) if masks else np.zeros(len(self.rows), np.bool_)

    def _match(self) -> None:
        """`members` are the rows of calls that were found on all ranks. `match` numbers those."""
        rows, calls = self.rows, np.flatnonzero(~self.is_named(STEP_ROW))
        index = numbered(*(key.take(calls) for key in (rows["step"], self.channel, rows["number"])))
        sizes = rows["size"].take(calls)
        is_matched = (np.bincount(index).take(index) == sizes) & (sizes > 1)
        unmatched_ns = rows["duration_ns"].take(calls)[~is_matched & (sizes != 1)].sum()
        if not is_matched.any() or unmatched_ns > _MOST_UNMATCHED * self.step_times.sum():
            if (sizes == 0).any():
                raise NoVerdictError("the calls do not say which ranks they are between")
            raise NoVerdictError("too few calls were found on all their ranks")
        self.members, self.match = calls[is_matched], numbered(index[is_matched])
        self.matches = int(self.match.max()) + 1
        self.examples = self.members.take(group_rows(self.match)[0])  # a row of each match
        sequences = rows["sequence"].take(self.members)
        if (sequences != rows["sequence"].take(self.examples).take(self.match)).any():
            raise NoVerdictError("the ranks number their steps differently")

    def _transfers(self) -> Array:
        rows, members, examples = self.rows, self.members, self.examples
        transfers = _extreme_by(np.minimum, self.match, rows["duration_ns"][members], self.matches)
        if len(at := np.flatnonzero(rows["peer"].take(examples) >= 0)):
            # A batch ends as one, so both ends of a send can have waited for something else.
            alike = numbered(self.channel[examples[at]], rows["bytes"][examples[at]])
            usual = 4 * quantile_by(alike, transfers[at], 0.25).take(alike)
            transfers[at] = np.minimum(transfers[at], np.minimum(usual, self._round_trips(at)))
        return transfers

    def _round_trips(self, sends: Array) -> Array:
        """A bound for each of these matches, from there and back, in which the clocks cancel."""
        rows, is_send = self.rows, self.is_named("send").take(self.members)
        ends = rows["start_ns"][self.members] + np.where(
            is_send, 0, rows["duration_ns"][self.members]
        )
        one_way = sum_by(self.match, np.where(is_send, -ends, ends), self.matches).take(sends)
        source = np.zeros(self.matches, np.int64)
        source[self.match[is_send]] = self.members[is_send]
        source = source.take(sends)
        origin, peer = np.take(self.ranks, self.owner[source]), rows["peer"][source]
        pair = numbered(np.minimum(origin, peer), np.maximum(origin, peer))
        trip = numbered(pair, rows["step"][source])
        count = int(trip.max()) + 1
        ways = _extreme_by(np.minimum, 2 * trip + (origin < peer), one_way, 2 * count).reshape(
            -1, 2
        )
        trips = np.where((ways < _LONGEST).all(axis=1), ways.sum(axis=1).clip(min=0), _LONGEST // 8)
        return np.asarray(4 * quantile_by(pair, trips.take(trip)).take(pair))

    def _connect(self) -> None:
        """The nodes are the rows, then each rank's end, then the matches."""
        rows, count, members = self.rows, len(self.rows), self.members
        following = np.arange(1, count + 1)
        following[self.firsts[1:] - 1] = self._ends = count + np.arange(len(self.ranks))
        self._first_match = count + len(self.ranks)
        match_of = np.full(count, -1)
        match_of[members] = self.match
        # A sender or a root can leave before the others have come.
        is_long = rows["duration_ns"] > 2 * self.times.transfer.take(match_of) + _PROMPT_NS
        waits = (match_of >= 0) & (self.is_named(*SYNCHRONISING, "recv") | is_long)
        self._calls = calls = np.flatnonzero(~self.is_named(STEP_ROW))
        self._awaited, self._fixed = (
            match_of[calls],
            np.where(waits, -1, rows["duration_ns"])[calls],
        )
        self._ended_in = calls + rows["overlaps"][calls]
        self._own = self.times.own
        self._rest = (rows["rest_ns"][calls] / self._own[self._ended_in].clip(min=1)).clip(max=1)
        ending = np.where(waits, self._first_match + match_of, np.arange(count))
        queued = members[rows["follows"][members] > 0]
        self._behind = calls.searchsorted(queued - rows["follows"][queued])
        is_other = self._awaited[self._behind] != match_of[queued]
        queued, self._behind = queued[is_other], self._behind[is_other]
        self._sources = np.concatenate(
            [np.arange(count), ending[calls], ending[calls[self._behind]], members]
        )
        arrivals = self._first_match + np.append(match_of[queued], self.match)
        targets = np.concatenate([following, following[self._ended_in], arrivals])
        self._graph = Graph(self._first_match + self.matches, self._sources, targets)

    def _durations(self, times: Times) -> Array:
        """Of each call, from when it can end."""
        transfers = times.transfer.take(self._awaited)
        is_matched = self._awaited >= 0
        fixed = np.where(is_matched, np.minimum(self._fixed, transfers), self._fixed)
        return np.where(self._fixed < 0, transfers, fixed)

    def _run(self, times: Times) -> tuple[Array, Array]:
        own, durations = times.own, self._durations(times)
        # What is cut from a row goes from its end, or a hidden call would begin to hold it up.
        in_row, before = own[self._ended_in], (1 - self._rest) * self._own[self._ended_in]
        rest = np.minimum(self._rest * in_row, in_row - before).clip(min=0)
        parts = own, durations + rest, durations[self._behind]
        found = self._graph.longest_paths(np.concatenate([*parts, np.zeros(len(self.members))]))
        if found is None:
            raise NoVerdictError("the ranks' calls do not fit together")
        return found

    def replay(self, times: Times) -> float:
        """The mean step, in nanoseconds."""
        return float(self._run(times)[0].take(self._ends).max() / self.steps)

    def transfer_shares(self) -> dict[str, float]:
        """For each kind of call, the share of its time that was no wait for another rank."""
        rows = self.rows.only("name", "duration_ns", "peer", "calls").take(self.members)
        names = np.where((rows["peer"] >= 0) & (rows["calls"] > 1), _BOTH_WAYS, rows["name"])
        sums = tally(names, rows["duration_ns"], self.times.transfer[self.match].astype(np.int64))
        times = zip(sums.names, sums.values.tolist(), strict=True)
        return {name: transfer_ns / all_ns for name, (_, all_ns, transfer_ns) in times if all_ns}

    def critical_path(self, times: Times) -> "CriticalPath":
        reached, last_edges = self._run(times)
        node, edges = int(self._ends[reached.take(self._ends).argmax()]), []
        while (edge := int(last_edges[node])) >= 0:
            edges.append(edge)
            node = int(self._sources[edge])
        path, count, calls = np.array(edges[::-1]), len(self.rows), len(self._calls)
        path = path[path < count + calls + len(self._behind)]
        is_chain, is_queue = path < count, path >= count + calls
        call = np.where(is_chain, 0, path - count)
        call[is_queue] = self._behind[call[is_queue] - calls]
        return CriticalPath(
            rows=np.where(is_chain, path, self._ended_in[call]),
            shares=np.where(is_chain, 1, self._rest[call] * ~is_queue),
            transfers_ns=self._durations(times)[call] * ~is_chain,
        )

    def pieces(self, path: "CriticalPath") -> list[PathPiece]:
        """The part of the path in the step of median length."""
        head = self.heads[self.step_times.mean(axis=0).argsort()[self.steps // 2]]
        at = np.flatnonzero(self.rows["step"][path.rows] == self.rows["step"][head])
        ranks = np.take(self.ranks, self.owner[path.rows[at]]).repeat(2).tolist()
        times = np.column_stack([path.transfers_ns, self.times.own[path.rows] * path.shares])[at]
        least_ns, pieces, carried_ns = times.sum() / _MOST_PIECES, list[PathPiece](), 0
        for rank, kind, time_ns in zip(ranks, itertools.cycle(_KINDS), map(round, times.flat)):
            # One that is too short to see joins the next, so the sum stays right.
            carried_ns += time_ns
            if pieces and (pieces[-1].rank, pieces[-1].kind) == (rank, kind):
                pieces.append(PathPiece(rank, kind, pieces.pop().duration_ns + carried_ns))
            elif carried_ns >= least_ns and 2 * time_ns * len(ranks) >= times.sum():
                pieces.append(PathPiece(rank, kind, carried_ns))
            else:
                continue
            carried_ns = 0
        return pieces


class CriticalPath(NamedTuple):
    """In order. Each part is a transfer, and then this share of a row's own time."""

    rows: Array
    shares: Array
    transfers_ns: Array
