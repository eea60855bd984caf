"""Follows the replays of CUDA graphs. A step that ends in a capture ends again with each."""

from __future__ import annotations

import threading
from typing import Any, Callable

from .hooks import call_first
from .wrapping import wrap_without_span

_STEP_ENDS = "_kinestream_step_ends"
_captures: dict[int, dict[object, Callable[[], None]]] = {}  # by the thread that is capturing
_cuda: Any = None
_follows_replays = False
_replays = 0


def watch(torch: Any) -> None:
    global _cuda
    _cuda = torch.cuda

    def note_capture(graph: Any, *_: object, **__: object) -> None:
        vars(graph)[_STEP_ENDS] = _captures[threading.get_ident()] = {}

    def note_end(*_: object, **__: object) -> None:
        _captures.pop(threading.get_ident(), None)

    call_first(_cuda.CUDAGraph, "capture_begin", note_capture)
    call_first(_cuda.CUDAGraph, "capture_end", note_end)


def repeat_at_replays(source: object, end_step: Callable[[], None]) -> None:
    """If this thread is capturing. A graph that holds several steps of a source counts as one."""
    if _captures and (step_ends := _captures.get(threading.get_ident())) is not None:
        step_ends[source] = end_step
        _follow_replays()


def count_replays() -> int | None:
    """Since the first time that it was asked. None if replays cannot be seen."""
    if not hasattr(getattr(_cuda, "CUDAGraph", None), "replay"):
        return None
    _follow_replays()
    return _replays


def _follow_replays() -> None:
    """Not before it is needed, since most jobs' replays end no step."""
    global _follows_replays
    if _follows_replays:
        return
    _follows_replays, replay = True, _cuda.CUDAGraph.replay

    def replaying(graph: Any) -> None:
        global _replays
        _replays += 1
        replay(graph)
        for end_step in list(vars(graph).get(_STEP_ENDS, {}).values()):
            end_step()

    _cuda.CUDAGraph.replay = wrap_without_span(replay, replaying)
