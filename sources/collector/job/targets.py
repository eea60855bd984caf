"""The functions to mark. Every Python process of a job loads this, so it imports little."""

from __future__ import annotations

import os

UNCALLED = "uncalled"  # marked, with no call so far


class Target:
    def __init__(self, sort: str, text: str, label: str = "", number: int = -1) -> None:
        """`number` is its place among those that the user has given."""
        self.sort, self.number = sort, number
        self.module, _, self.path = text.partition(":")
        self.label, self.is_given = label or self.path, number >= 0


def names_of_script(script: dict[str, object]) -> set[str]:
    """What the user may call the script, given its globals."""
    stem = os.path.splitext(os.path.basename(str(script.get("__file__") or "")))[0]
    return {"__main__", getattr(script.get("__spec__"), "name", stem)}


# Checked against transformers 5.27, vLLM 0.36 and SGLang 1.0. One that has moved is left alone.
_DEFAULTS = (
    Target("span", "transformers.generation.utils:GenerationMixin.generate", "generate"),
    Target("vllm", "vllm.v1.worker.gpu_worker:Worker.execute_model"),
    Target("model_step", "sglang.srt.managers.scheduler:Scheduler.run_batch", "run_batch"),
)


def targets() -> list[Target]:
    given = [
        (sort, text)
        for sort in ("step", "span")
        for text in os.environ.get(f"KINESTREAM_{sort.upper()}", "").replace(",", " ").split()
    ]
    own = [Target(sort, text, number=at) for at, (sort, text) in enumerate(given)]
    named = {(target.module, target.path) for target in own}
    return own + [target for target in _DEFAULTS if (target.module, target.path) not in named]
