"""Tells optimizers of one class apart, and marks the steps of a compiled or captured one."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from typing import Any

from .graph_steps import repeat_at_replays
from .hooks import encode

_MOST_OPTIMIZERS = 1 << 16


def _breaks_the_graph(step: Any) -> bool:
    """Most of PyTorch's own do, so one more break changes nothing. Others may be compiled whole."""
    while step is not None and getattr(getattr(step, "__code__", 0), "co_name", 0) != "_use_grad":
        step = getattr(step, "__wrapped__", None)
    return step is not None


def watch(library: ctypes.PyDLL, torch: Any) -> None:
    base = torch.optim.Optimizer
    is_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", None)
    after_step = getattr(base, "_optimizer_step_code", None)
    prepare = getattr(base, "_patch_step_function", None)
    if not (is_compiling and after_step and prepare):
        return
    numbers: dict[tuple[type, int], int] = {}
    breaking: set[type] = set()

    def mark_step(optimizer_class: type, json: bytes | None) -> None:
        name = encode(f"Optimizer.step#{optimizer_class.__name__}.step")
        if library.ks_annotate(name, json):
            library.ks_end(name)

    def note(optimizer: Any) -> None:
        with contextlib.suppress(Exception):
            # By its first parameter, since some jobs make a new optimizer for each step.
            key = type(optimizer), id(optimizer.param_groups[0]["params"][0])
            if len(numbers) >= _MOST_OPTIMIZERS:
                numbers.clear()
            number = numbers.setdefault(key, len(numbers))
            json = b'{"Optimizer number":%d}' % number if number else None
            if not library.ks_describe_innermost(b"Optimizer.step#", json):
                mark_step(key[0], json)
            repeat_at_replays(key, lambda: mark_step(key[0], json))

    note_outside_the_graph = torch._disable_dynamo(note)

    @functools.wraps(after_step)
    def note_step(self: Any) -> None:
        after_step(self)
        if not is_compiling() or type(self) in breaking:
            note_outside_the_graph(self)

    @functools.wraps(prepare)
    def note_class(self: Any) -> None:
        if _breaks_the_graph(type(self).step):
            breaking.add(type(self))
        prepare(self)

    base._optimizer_step_code, base._patch_step_function = note_step, note_class
