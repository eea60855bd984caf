"""How much work a call of a serving library has: its tokens, and its batch.

Only shapes and the host's own numbers are read, so nothing waits for the GPU. What a library no
longer has where we look for it is left out.
"""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Dict

from . import billing, graph_steps

Sizes = Dict[str, Any]


def _known(**readers: Callable[[], object]) -> Sizes:
    started, sizes = billing.start(), {}
    for name, read in readers.items():
        with contextlib.suppress(Exception):
            if type(value := read()) in (int, bool):
                sizes[name] = value
    billing.stop(started)
    return sizes


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], *names: str) -> Any:
    """A method's first, or else the first of these that is given."""
    return next(
        (given for given in (*args[1:2], *map(kwargs.get, names)) if given is not None), None
    )


class Generation:
    """A call of transformers' `generate`. Tokens are those of one sequence, with its padding."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = _argument(args, kwargs, "inputs", "input_ids")
        embedded: Any = kwargs.get("inputs_embeds")

        def prompt_tokens() -> object:
            if embedded is not None:
                return embedded.shape[1]
            return None if given.is_floating_point() else given.shape[1]  # as for audio

        def repeated_tokens() -> object:
            """Those with which the output begins."""
            if getattr(getattr(args[0], "config", None), "is_encoder_decoder", False):
                begun = kwargs.get("decoder_input_ids")
                return 1 if begun is None else begun.shape[1]
            if given is None:
                return 1 if embedded is None else 0
            return given.shape[1]

        self.sizes = _known(
            prompt_tokens=prompt_tokens,
            batch_size=lambda: (embedded if given is None else given).shape[0],
            repeated=repeated_tokens,
        )
        self._repeated = self.sizes.pop("repeated", None)

    def finish(self, output: Any) -> None:
        self.sizes.update(
            _known(
                new_tokens=lambda: getattr(output, "sequences", output).shape[1] - self._repeated
            )
        )


class _ModelStep:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes, self._replays = sizes, graph_steps.count_replays()

    def finish(self, _output: Any) -> None:
        if self._replays is not None:
            self.sizes["graph"] = graph_steps.count_replays() != self._replays


class VllmStep(_ModelStep):
    def __init__(self, scheduled: Any) -> None:
        def context_tokens() -> object:
            new, cached = scheduled.scheduled_new_reqs, scheduled.scheduled_cached_reqs
            computed = sum(request.num_computed_tokens for request in new)
            return computed + sum(cached.num_computed_tokens) + scheduled.total_num_scheduled_tokens

        super().__init__(
            _known(
                tokens=lambda: scheduled.total_num_scheduled_tokens,
                batch_size=lambda: len(scheduled.num_scheduled_tokens),
                context_tokens=context_tokens,
            )
        )


class SglangStep(_ModelStep):
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        batch = _argument(args, kwargs, "batch")

        def tokens() -> object:
            # A batch that decodes can still have the count of its prefill.
            return len(batch.reqs) if batch.forward_mode.is_decode() else batch.extend_num_tokens

        def context_tokens() -> object:
            if (total := getattr(batch, "seq_lens_sum", None)) is not None:
                return total
            return sum(batch.seq_lens_cpu.tolist()) if batch.seq_lens_cpu.is_cpu else None

        super().__init__(
            _known(tokens=tokens, batch_size=lambda: len(batch.reqs), context_tokens=context_tokens)
        )


MEASURED: dict[str, type[Generation | SglangStep]] = {
    "transformers.generation.utils:GenerationMixin.generate": Generation,
    "sglang.srt.managers.scheduler:Scheduler.run_batch": SglangStep,
}
