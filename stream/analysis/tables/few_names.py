"""Bounds the work of a digest in which nearly every annotation has a name of its own."""

import numpy as np

from ...columns.memo import factorize
from ...columns.table import Array
from ...model.kinds import Kind
from ...model.latencies import family_of
from ...model.rows import Rows
from ...model.tally import OTHER, sum_by

MOST_NAMES = 1024
_ZEROS = str.maketrans("123456789", "0" * 9)


def with_few_names(parts: list[Rows]) -> list[Rows]:
    """The lightest names become their family, as in `request N`, and the lightest families `other`.

    Only the answers are made from these. The activities keep their names.
    """
    masks = [part["kind"] == Kind.USER_ANNOTATION.value for part in parts]
    if sum(map(np.count_nonzero, masks)) <= 2 * MOST_NAMES:
        return parts
    columns = "name", "start_ns", "end_ns"
    spans = Rows.concat(part.pick(mask, *columns) for part, mask in zip(parts, masks, strict=True))
    names, index = factorize(spans["name"])
    if len(names) <= 2 * MOST_NAMES:
        return parts
    times = sum_by(index, spans["end_ns"] - spans["start_ns"], len(names))
    shown, first, renamed = _shown(names, times).take(index), 0, []
    for part, mask in zip(parts, masks, strict=True):
        column, count = part["name"].copy(), int(mask.sum())
        column[mask], first = shown[first : first + count], first + count
        renamed.append(part.replace(name=column))
    return renamed


def _shown(names: list[str], times: Array) -> Array:
    slots: dict[str, int] = {}
    index = np.array([slots.setdefault(_family(name), len(slots)) for name in names])
    families = np.array(list(slots), object)
    families[sum_by(index, times, len(slots)).argsort()[:-MOST_NAMES]] = OTHER
    is_kept = index == slots.get("ProfilerStep#N", -1)
    is_kept[times.argsort()[-MOST_NAMES:]] = True
    return np.where(is_kept, np.array(names, object), families.take(index))


def _family(name: str) -> str:
    """As `family_of`. Names that differ only in their digits share one entry of its cache."""
    if "0" not in (shape := name.translate(_ZEROS)):
        return name
    return family_of[name] if "0" in (family := family_of[shape]) else family
