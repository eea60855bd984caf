"""Tells optimizers of one class apart, and marks the steps of a compiled or captured one."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import weakref
from typing import Any, Callable

from . import billing
from .graph_steps import repeat_at_replays
from .hooks import call_first, encode
from .wrapping import hidden

_MOST_OPTIMIZERS = 1 << 16


def _use_grad_in(step: Any) -> Any:
    """PyTorch's wrapper of that name, which most of its own optimizers have, or None.

    It breaks the graph on purpose and is never compiled, so what it calls can run outside any graph
    with no further break.
    """
    while step is not None and getattr(getattr(step, "__code__", 0), "co_name", 0) != "_use_grad":
        step = getattr(step, "__wrapped__", None)
    return step


def watch(library: ctypes.PyDLL, torch: Any) -> None:
    base = torch.optim.Optimizer
    is_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", None)
    after_step = getattr(base, "_optimizer_step_code", None)
    prepare = getattr(base, "_patch_step_function", None)
    if not (is_compiling and after_step and prepare):
        return
    numbers: dict[tuple[type, int], int] = {}
    classes: weakref.WeakSet[type] = weakref.WeakSet()  # since the last compilation

    def mark_step(optimizer_class: type, json: bytes | None) -> None:
        name = encode(f"Optimizer.step#{optimizer_class.__name__}.step")
        if library.ks_annotate(name, json):
            library.ks_end(name)

    def note(optimizer: Any) -> None:
        started = billing.start()
        library.ks_expect_optimizer()  # it may have been made before we came
        with contextlib.suppress(Exception):
            # By its first parameter, since some jobs make a new optimizer for each step.
            key = type(optimizer), id(optimizer.param_groups[0]["params"][0])
            if len(numbers) >= _MOST_OPTIMIZERS:
                numbers.clear()
            number = numbers.setdefault(key, len(numbers))
            members = [b'"Optimizer number":%d' % number] if number else []
            json = b"{%b}" % members[0] if members else None
            if not library.ks_describe_innermost(b"Optimizer.step#", json):
                mark_step(key[0], json)
            members.append(b'"Graph replay":true')  # whose backward pass is not seen
            repeat_at_replays(key, lambda: mark_step(key[0], b"{%b}" % b",".join(members)))
        billing.stop(started)

    note_outside_the_graph = torch._disable_dynamo(note)

    def note_step(self: Any) -> None:
        after_step(self)
        # In this order, since asking Dynamo makes it compile a frame that it would have skipped.
        if not hasattr(type(self).step, "_kinestream_notes") and not is_compiling():
            note_outside_the_graph(self)

    def noting(step: Callable[..., Any]) -> Callable[..., Any]:
        @hidden
        def step_and_note(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = step(self, *args, **kwargs)
            if not is_compiling():
                note_outside_the_graph(self)
            return result

        torch._dynamo.eval_frame.skip_code(step_and_note.__code__)
        return step_and_note

    def before_compiling(*_: object, **__: object) -> None:
        """Not earlier, so that a job that compiles nothing has no frame of ours around its step."""
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            torch._dynamo.eval_frame.skip_code(note_step.__code__)
            while classes:
                step: Any = vars(classes.pop()).get("step")
                if use_grad := _use_grad_in(step):
                    for cell in use_grad.__closure__:
                        if cell.cell_contents is use_grad.__wrapped__:
                            cell.cell_contents = noting(cell.cell_contents)
                    step._kinestream_notes = True

    @functools.wraps(prepare)
    def note_class(self: Any) -> None:
        prepare(self)
        library.ks_expect_optimizer()
        classes.update(type(self).__mro__)
        callbacks = sys.modules.get("torch._dynamo.callback")
        handler = getattr(callbacks, "callback_handler", None)
        call_first(handler, "run_start_callbacks", before_compiling)

    base._optimizer_step_code = functools.wraps(after_step)(note_step)
    base._patch_step_function = note_class
