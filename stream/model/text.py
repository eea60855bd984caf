"""Making any name safe to show."""

import hashlib
import re
from collections.abc import Collection, Iterable

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_BRACKETS = re.compile(r"[<>()]")
# What a demangler adds. On ROCm a kernel's symbol is that of its descriptor, which ends in .kd.
_COMPILER_NOTE = re.compile(r" ?\[(?:clone |abi:)[^\]]{0,64}\]|(?<=[)>]) ?\.kd\Z")
_FUNCTOR = re.compile(
    r"\b(?!gpu_kernel|[AB]?(?:Un|Bin)aryFunctor)"
    r"(?:cutlass_\w+|launch_\w+|\w{0,60}(?:Functor|_functor|_kernel|Ops)\w*)"
)
LABEL_LENGTH = 96
_MOST_LISTED = 4


def valid_unicode(text: str) -> str:
    """Replace lone surrogates, which no UTF-8 output can hold."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def printable(text: str) -> str:
    """The text on one line, with nothing in it that a terminal would act on."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], valid_unicode(text))


def short_label(name: str, stem: str | None = None) -> str:
    """The name if it is short; otherwise its stem and a hash that keeps different names apart."""
    stem = name if stem is None else stem
    if stem == name and len(name) <= LABEL_LENGTH:
        return name
    digest = hashlib.blake2s(name.encode(), digest_size=4).hexdigest()
    return f"{stem[: LABEL_LENGTH - 9]}#{digest}"


def kernel_label(name: str) -> str:
    """A kernel's name without its template and function arguments, the same in every run."""
    bare = _COMPILER_NOTE.sub("", name).removeprefix("void ").replace("(anonymous namespace)::", "")
    outside, depth, position = [], 0, 0
    for bracket in _BRACKETS.finditer(bare):
        if depth == 0:
            outside.append(bare[position : bracket.start()])
        depth = depth + 1 if bracket[0] in "<(" else max(depth - 1, 0)
        position = bracket.end()
    if depth == 0:
        outside.append(bare[position:])
    stem = "".join(outside).strip()
    if bare != stem:
        stem = stem.rpartition(" ")[2].removeprefix("at::native::")  # after the return type
    # PyTorch and CUTLASS run hundreds of kernels through a few wrappers; this tells them apart.
    arguments = bare.partition("<")[2]
    if (functor := _FUNCTOR.search(arguments)) and bare.startswith(("at::native::", "cutlass::")):
        stem = f"{stem}<{functor[0]}>"
    return short_label(name, stem or name)


def runs_text(numbers: Iterable[int], most: int = 256) -> str:
    """Such as "0-3, 7", cut after `most` runs."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and number == runs[-1][-1] + 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return ", ".join("-".join(map(str, run)) for run in runs[:most]) + ", …" * (len(runs) > most)


def list_text(numbers: Iterable[int]) -> str:
    """Such as "0, 1 and 3", or for many "0-7, 9"."""
    *first, last = ordered = sorted(numbers)
    if len(ordered) > _MOST_LISTED:
        return runs_text(ordered, 8)
    return f"{', '.join(map(str, first))} and {last}" if first else str(last)


def ranks_in_words(ranks: Collection[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {list_text(ranks)}"


def ordinal_text(number: int) -> str:
    is_teen = number % 100 in (11, 12, 13)
    return f"{number}{'th' if is_teen else {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th')}"


def ranks_text(ranks: list[int], noun: str = "rank") -> str:
    return f"{noun}{'s' * (len(ranks) > 1)} {runs_text(ranks, 8)}"


def duration_text(ns: float) -> str:
    size, unit = next((u for u in ((1e9, "s"), (1e6, "ms")) if abs(ns) >= u[0]), (1e3, "us"))
    return f"{ns / size:,.1f} {unit}"
