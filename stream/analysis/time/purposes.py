"""What the name of a span or a function says of its purpose: a checkpoint or an evaluation."""

import re

from ...columns.memo import Memo
from ...model.frames import Frame, frames_of
from ...model.interruption import CHECKPOINTS, EVALUATION

TRAINING = "training"  # the job's real work, though it may come only every few steps
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_STATE = "(model|models|state|weights|pretrained|params|adapter|optimizer|best|last|latest)"
# For a name as lower-case words, each with a space on both sides. The first that matches wins.
_PURPOSES = {
    "": r" (load|restore|resume|activation|gradient|forward|backward|function|checkpointed) "
    r"| (train|training|fit) (and|with|eval|val|loop) ",
    CHECKPOINTS: rf" (checkpoints?|checkpointing|ckpt|snapshot) |^ (save|persist) $"
    rf"| (save|persist|dump) (\w+ )?{_STATE} ",
    EVALUATION: r" (eval|evals|evaluate|evaluation|validation) |^ (val|valid|validate|test) $"
    r"| (val|valid|validate|test) (model|step|epoch|loop|loss|one) | (run|do) (val|valid|test) "
    r"| estimate loss ",
    TRAINING: r" rollouts? ",
}
_PATTERNS = [(purpose, re.compile(pattern)) for purpose, pattern in _PURPOSES.items()]
# A library has too many functions to go by their words.
_IN_LIBRARIES = {
    **dict.fromkeys(("save_checkpoint", "_save_checkpoint", "save_pretrained"), CHECKPOINTS),
    **dict.fromkeys(("save_model", "save_state", "save_file", "async_save"), CHECKPOINTS),
    **dict.fromkeys(("_save_state_dict", "write_checkpoint"), CHECKPOINTS),
    **dict.fromkeys(("evaluation_loop", "_evaluation_step", "_run_evaluate"), EVALUATION),
    **dict.fromkeys(("validation_step", "evaluate_and_print_results"), EVALUATION),
}


def _of_name(name: str) -> str:
    words = f" {' '.join(_WORDS.findall(name[:256])).lower()} "
    return next((purpose for purpose, pattern in _PATTERNS if pattern.search(words)), "")


purpose_of_name = Memo(_of_name, limit=1 << 12)


def purpose_of_frame(frame: Frame) -> str:
    function = frame.function.rpartition(".")[2]
    if frame.is_users:
        return purpose_of_name[function]
    if function == "_save" and frame.file.endswith("torch/serialization.py"):
        return CHECKPOINTS
    if function == "run" and frame.file.endswith("loops/evaluation_loop.py"):  # Lightning's
        return EVALUATION
    return _IN_LIBRARIES.get(function, "")


def _of_stack(stack: str) -> tuple[str, str]:
    """That of the innermost function which has one, and that function."""
    found = ((purpose_of_frame(frame), frame.function) for frame in reversed(frames_of(stack)))
    return next((own for own in found if own[0]), ("", ""))


purpose_of_stack = Memo(_of_stack, limit=1 << 11)
