"""Marks vLLM's model step, which can take two calls of its worker."""

from __future__ import annotations

import itertools
import time
from typing import Any

from . import spans
from .sizes import VllmStep
from .wrapping import wrap_without_span

_numbers = itertools.count()


def mark(module: Any) -> str | None:
    worker = module.Worker
    execute, sample = worker.execute_model, getattr(worker, "sample_tokens", None)
    if hasattr(execute, "_kinestream_mark"):
        return None
    began_ns = 0  # of the step that is going on
    sizes: dict[str, Any] = {}

    def end_step() -> None:
        nonlocal began_ns
        if began_ns:
            spans.end_step("ks_model_step", _numbers, time.monotonic_ns() - began_ns, sizes)
        began_ns = 0

    def executing(self: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal began_ns, sizes
        # With no tokens it only tidies up after requests that have ended.
        if getattr(scheduler_output, "total_num_scheduled_tokens", None) == 0:
            return execute(self, scheduler_output, *args, **kwargs)
        step = VllmStep(scheduler_output)
        began_ns, sizes = time.monotonic_ns(), step.sizes
        with spans.span("execute_model", **sizes):
            output = execute(self, scheduler_output, *args, **kwargs)
            step.finish(output)
            spans.describe("execute_model", sizes)
        if output is not None or sample is None:  # None asks for sample_tokens
            end_step()
        return output

    def sampling(*args: Any, **kwargs: Any) -> Any:
        assert sample
        if not began_ns:
            return sample(*args, **kwargs)
        with spans.span("sample_tokens", **sizes):
            output = sample(*args, **kwargs)
        end_step()
        return output

    worker.execute_model = wrap_without_span(execute, executing)
    worker.execute_model._kinestream_mark = "model_step"
    if sample:
        worker.sample_tokens = wrap_without_span(sample, sampling)
    return None
