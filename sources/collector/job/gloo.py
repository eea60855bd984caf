"""Tells the observer which group gloo's calls belong to, which PyTorch records only for NCCL.

Each group runs its collectives on threads of its own. Sends and receives begin on the caller's.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import threading
from typing import Any, Callable

from .wrapping import hidden, wrap_without_span

_WAIT = b"gloo:wait"
_RANKS_LISTED = 30  # as in Kineto
_MOST_UNDER_WAY = 4096


def _threads() -> set[int]:
    with contextlib.suppress(OSError):
        return set(map(int, os.listdir("/proc/self/task")))
    return set()


def _described(group: Any, ranks: list[int]) -> bytes:
    """An object that is still open."""
    listed = ", ".join(map(str, ranks[:_RANKS_LISTED])) + ", ..." * (len(ranks) > _RANKS_LISTED)
    fields = {"Process Group Name": group.group_name, "Process Group Ranks": f"[{listed}]"}
    return json.dumps({**fields, "Group size": len(ranks)})[:-1].encode()


def _as_method(original: Callable[..., Any]) -> Callable[..., Any]:
    """pybind takes our wrapper for an override, unless the caller has the method's name."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self, *args, **kwargs)

    method.__code__ = method.__code__.replace(co_name=original.__name__)
    return hidden(method)


class _Groups:
    def __init__(self, observer: ctypes.PyDLL, collector: ctypes.PyDLL, c10d: Any) -> None:
        self._observer, self._collector, self._c10d = observer, collector, c10d
        self._workers: set[int] = set()
        self._under_way: set[int] = set()  # the ids of sends and receives that nobody has awaited
        self._watches_peers = self._watches_waits = False

    def watch(self) -> None:
        make = self._c10d._new_process_group_helper

        def making(*args: Any, **kwargs: Any) -> Any:
            before = _threads()
            made = make(*args, **kwargs)
            # A rank outside the group gets none, and a release may have other arguments.
            with contextlib.suppress(AttributeError, LookupError, TypeError, RuntimeError):
                self._note(made[0], args[2], before)
            return made

        self._c10d._new_process_group_helper = wrap_without_span(make, making)

    def _note(self, group: Any, ranks: list[int], threads_before: set[int]) -> None:
        if "cpu" not in (device.type for device in group._device_types):
            return
        threads, described = _threads(), _described(group, list(ranks or range(group.size())))
        for tid in self._workers - threads:
            self._observer.ks_describe_gloo(tid, None)
        for tid in threads - threads_before:
            self._observer.ks_describe_gloo(tid, described)
        self._workers = self._workers & threads | threads - threads_before
        if not self._watches_peers:
            self._watches_peers, groups = True, self._c10d.ProcessGroup
            groups.send = self._with_peer(groups.send, b"Dst Rank")
            groups.recv = self._with_peer(groups.recv, b"Src Rank")

    def _with_peer(self, original: Callable[..., Any], key: bytes) -> Any:
        call = _as_method(original)

        def calling(*args: Any, **kwargs: Any) -> Any:
            described, tid = None, threading.get_native_id()
            with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
                group, tensors, peer = args[:3]
                if tensors[0].is_cpu:
                    ranks = list(self._c10d._world.pg_group_ranks[group])
                    described = b'%b,"%b":%d' % (_described(group, ranks), key, ranks[peer])
            if not described:
                return call(*args, **kwargs)
            self._observer.ks_describe_gloo(tid, described)
            try:
                work = call(*args, **kwargs)
            finally:
                self._observer.ks_describe_gloo(tid, None)
            self._await_visibly(work)
            return work

        return wrap_without_span(original, calling)

    def _await_visibly(self, work: Any) -> None:
        """A send's range lasts until it is awaited, so only the wait shows when it held us up."""
        if len(self._under_way) >= _MOST_UNDER_WAY:
            self._under_way.clear()
        self._under_way.add(id(work))
        if self._watches_waits:
            return
        self._watches_waits, original = True, self._c10d.Work.wait
        wait = _as_method(original)

        def waiting(*args: Any, **kwargs: Any) -> Any:
            if not args or id(args[0]) not in self._under_way:
                return wait(*args, **kwargs)
            self._under_way.discard(id(args[0]))
            self._collector.ks_annotate(_WAIT, None)
            try:
                return wait(*args, **kwargs)
            finally:
                self._collector.ks_end(_WAIT)

        self._c10d.Work.wait = wrap_without_span(original, waiting)


def watch(observer: ctypes.PyDLL, collector: ctypes.PyDLL, c10d: Any) -> None:
    _Groups(observer, collector, c10d).watch()
