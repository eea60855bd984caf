"""Mends the JSON that Kineto breaks. It escapes nothing in names, and prints `inf` and `nan`."""

import re
from collections.abc import Iterator

# Where a broken event ends: before the next one, or with the list.
EVENT_END = re.compile(
    r"""\}(?=\s*,\s*\{\s*"(?:ph|name|cat|pid|tid|ts|args)"|\s*,?\s*\]\s*(?:\}?\s*\Z|,\s*"))"""
)
VALUE_END = re.compile(r'"(?=\s*(?:\}\s*\Z|,\s*"))')  # of a broken text at the top level
_NOT_A_NUMBER = re.compile(r'(":\s*)(-?inf|-?nan|)(?=\s*[,}])')
_SPELLED = {"inf": "Infinity", "-inf": "-Infinity", "nan": "NaN", "-nan": "NaN", "": "null"}
_TEXT = re.compile(r'"(.*?)"(?=\s*(?::|,\s*["\[{\d]|[}\]]|\Z))', re.DOTALL)


def repairs(broken: str) -> Iterator[str]:
    """Texts to try, the least changed first."""
    yield (text := _NOT_A_NUMBER.sub(lambda found: found[1] + _SPELLED[found[2]], broken))
    yield _TEXT.sub(lambda found: '"' + re.sub(r'["\\]', r"\\\g<0>", found[1]) + '"', text)
