"""Python frames and stacks as text, and which frame of a stack is the user's own.

A frame is spelled as Kineto spells it, `train.py(31): _save`. A stack has one on each line, the
outermost first.
"""

import re
import sys
from typing import Any, NamedTuple

from msgspec import Struct, structs

from ..columns.memo import Memo
from .text import printable

MAX_FRAMES, _INNER_FRAMES = 128, 112
_LONGEST_PART = 512
_FRAME = re.compile(r"(.+?)\(([0-9]{1,9})\): (.*)")
_INSTALLED = re.compile(
    r"/(site|dist)-packages/|/lib(64)?/python3[.0-9]*t?(/|\.zip)|/torchinductor_[^/]*/"
    r"|/bin/[^/.]+$"  # a package's command
    r"|/sources/collector/(job|site)/"  # ours, in an editable install
)
# Kineto cuts the folder of installation off a path, so there only the package's name tells.
_PACKAGES = sys.stdlib_module_names | {
    *("torch", "torchvision", "torchaudio", "torchmetrics", "torchrec", "torchao", "functorch"),
    *("transformers", "accelerate", "datasets", "diffusers", "peft", "trl", "huggingface_hub"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "deepspeed", "megatron", "timm"),
    *("vllm", "sglang", "triton", "flash_attn", "flashinfer", "transformer_engine", "xformers"),
    *("numpy", "scipy", "pandas", "PIL", "einops", "tqdm", "wandb", "ray", "hydra", "zmq"),
    *("typing_extensions", "IPython", "ipykernel", "kinestream"),
}


class PythonFrame(Struct):
    """A frame as results have it."""

    function: str
    file: str
    line: int
    label: str
    user: bool


class Frame(NamedTuple):
    """One with no file is a built-in function, or the name of a thread."""

    function: str
    file: str = ""
    line: int = 0

    @property
    def text(self) -> str:
        function, file = self.function[:_LONGEST_PART], self.file[-_LONGEST_PART:]
        return printable(f"{file}({self.line}): {function}" if file else function)

    @property
    def label(self) -> str:
        return f"{self.function}{self._place}"

    @property
    def in_words(self) -> str:
        return f"`{self.function}`{self._place}"

    @property
    def _place(self) -> str:
        return f" ({self.file.rpartition('/')[2]}:{self.line})" if self.file else ""

    @property
    def is_users(self) -> bool:
        """Whether it is outside the standard library and the installed packages."""
        if self.file.startswith("/"):
            return not _INSTALLED.search(self.file)
        package = self.file.partition("/")[0].removesuffix(".py")
        return bool(package) and package[0] != "<" and package not in _PACKAGES

    @property
    def described(self) -> PythonFrame:
        return PythonFrame(self.function, self.file, self.line, self.label, self.is_users)

    def as_data(self) -> dict[str, Any]:
        """For the details of an incident."""
        return structs.asdict(self.described)


def _parse(text: str) -> Frame:
    found = _FRAME.fullmatch(text)
    return Frame(found[3], found[1], int(found[2])) if found else Frame(text)


parsed_frame = Memo(_parse, limit=1 << 14)
_is_users = Memo[str, bool](lambda text: parsed_frame[text].is_users, limit=1 << 14)


def stack_of(frames: list[str]) -> str:
    """Without importlib's frames, and without its parent's if it is a forked child's."""
    frames = [frame for frame in frames if not frame.startswith("<frozen importlib.")] or frames
    for at in reversed(range(len(frames))):
        if frames[at].endswith("): _bootstrap") and "multiprocessing/process.py(" in frames[at]:
            frames = frames[at:]
            break
    if len(frames) > MAX_FRAMES:  # of the outer ones, only the user's stay
        outer = [frame for frame in frames[:-_INNER_FRAMES] if _is_users[frame]]
        frames = outer[_INNER_FRAMES - MAX_FRAMES :] + frames[-_INNER_FRAMES:]
    return "\n".join(frames)


def frames_of(stack: str) -> list[Frame]:
    return [parsed_frame[text] for text in stack.split("\n")] if stack else []


def _line_depth(frames: list[str]) -> int:
    """The innermost of the user's frames, or else the innermost that has a file."""
    inner_first = range(len(frames) - 1, -1, -1)
    if (own := next((at for at in inner_first if _is_users[frames[at]]), None)) is not None:
        return own
    return next((at for at in inner_first if parsed_frame[frames[at]].file), len(frames) - 1)


def _line_key(stack: str) -> str:
    frames = stack.split("\n")
    at = _line_depth(frames)
    return frames[at] if at == len(frames) - 1 else f"{frames[at]}\n{frames[-1]}"


# A stack cut down to the user's line and, if that is another, the innermost frame.
line_key = Memo(_line_key, limit=1 << 12)


def line_of(stack: str) -> Frame:
    return parsed_frame[line_key[stack].partition("\n")[0]]


def up_to_line(stack: str) -> str:
    frames = stack.split("\n")
    return "\n".join(frames[: _line_depth(frames) + 1])
