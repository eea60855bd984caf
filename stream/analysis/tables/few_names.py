"""Bounds the work of a digest in which nearly every annotation has a name of its own.

Each name in a digest costs the tables, the detectors and the metrics up to 100 µs. So in a flood,
the light names become their family, as in `request N`, and the light families `other`. Only the
answers are made from these. The activities keep their names.
"""

import numpy as np

from ...columns.memo import factorize
from ...columns.table import Array
from ...model.kinds import GPU_WORK, Kind
from ...model.latencies import families_of
from ...model.rows import NO_TIME, Rows
from ...model.tally import OTHER, sum_by
from .classify import Role, role_of, span_role

MOST_NAMES, MOST_FAMILIES = 2048, 128  # in one digest
# Of unseen names: enough at once for every module of a large model, and then a steady trickle.
FIRST_NAMES, NAMES_PER_SECOND, FEWEST_NEW = 4096, 64, 16
_MOST_KNOWN = 2 * FIRST_NAMES
_ANNOTATIONS = frozenset({Kind.USER_ANNOTATION})
# Each has the role that it stands for. The names of the other roles are PyTorch's own, and few.
_OTHERS: dict[int, str] = {
    Role.PLAIN: OTHER,
    Role.LOADING: f"{OTHER} data loading",
    Role.COMPILING: f"{OTHER} (dynamo_timed)",
}


class FewNames:
    """For one process. GPU work can come in another digest than its annotation."""

    def __init__(self) -> None:
        self._limits = _Limit(_ANNOTATIONS, "name"), _Limit(GPU_WORK, "annotation")

    def apply(self, parts: list[Rows]) -> list[Rows]:
        for limit in self._limits:
            parts = limit.apply(parts)
        return parts


class _Limit:
    """On the names in one column of some kinds of activities."""

    def __init__(self, kinds: frozenset[Kind], column: str) -> None:
        self._kinds, self._column = kinds, column
        # A name that comes in two digests running is no longer unseen, however light it is.
        self._known, self._turned_away = set[str](), set[str]()
        self._allowed, self._refilled_ns = float(FIRST_NAMES), NO_TIME

    def apply(self, parts: list[Rows]) -> list[Rows]:
        column, masks = self._column, [part.is_kind(self._kinds) for part in parts]
        picked = zip(parts, masks, strict=True)
        rows = Rows.concat(part.pick(mask, column, "start_ns", "end_ns") for part, mask in picked)
        if not len(rows):
            return parts
        self._refill(int(rows["end_ns"].max()))
        texts, text_at = factorize(rows.held(column))
        names, name_at = _numbered(texts)
        index = name_at.take(text_at)
        shown = self._shown(names, sum_by(index, rows["end_ns"] - rows["start_ns"], len(names)))
        if shown is None:
            return parts
        renamed, first = [], 0
        for part, mask in zip(parts, masks, strict=True):
            if count := int(np.count_nonzero(mask)):
                values = part[column].copy()
                values[mask], first = shown.take(index[first : first + count]), first + count
                part = part.replace(**{column: values})
            renamed.append(part)
        return renamed

    def _refill(self, now_ns: int) -> None:
        earned = NAMES_PER_SECOND * max(now_ns - self._refilled_ns, 0) / 1e9
        self._allowed = min(max(self._allowed + earned, FEWEST_NEW), FIRST_NAMES)
        self._refilled_ns = now_ns

    def _shown(self, names: list[str], times: Array) -> Array | None:
        """What stands for each name, or None if each stands for itself."""
        if len(self._known) > _MOST_KNOWN:
            self._known.intersection_update(names)
        seen, self._turned_away = self._turned_away, set()
        seen |= self._known
        is_exempt = np.array([_is_exempt(name) for name in names])
        at = (~is_exempt).nonzero()[0]
        shown = np.array(names, object)
        light = at[~self._admit(shown.take(at), times.take(at), seen, MOST_NAMES)]
        if not len(light):
            return None
        listed, index = _numbered(families_of(shown.take(light).tolist()))
        families, times = np.array(listed, object), sum_by(index, times.take(light), len(listed))
        self._allowed += FEWEST_NEW
        is_light = ~self._admit(families, times, seen, MOST_FAMILIES)
        families[is_light] = [_other(family) for family in families[is_light].tolist()]
        shown[light] = families.take(index)
        return shown

    def _admit(self, names: Array, times: Array, seen: set[str], most: int) -> Array:
        """Which of them stay: the heaviest, and no more unseen ones than are allowed."""
        order = (-times).argsort(kind="stable")
        is_new = ~np.fromiter(map(seen.__contains__, names.tolist()), np.bool_, len(names))[order]
        fits = ~is_new | (is_new.cumsum() <= self._allowed)
        fits &= fits.cumsum() <= most
        self._allowed -= np.count_nonzero(fits & is_new)
        stays = np.empty_like(fits)
        stays[order] = fits
        self._known.update(names[stays].tolist())
        self._turned_away.update(names[~stays].tolist())
        return stays


def _numbered(texts: list[str]) -> tuple[list[str], Array]:
    """The different ones, and for each text the index of its own."""
    if len(set(texts)) == len(texts):
        return texts, np.arange(len(texts))
    slots = {text: at for at, text in enumerate(dict.fromkeys(texts))}
    return list(slots), np.fromiter(map(slots.__getitem__, texts), np.intp, len(texts))


def _is_exempt(name: str) -> bool:
    """A step's number is in its name. Work that is in no annotation has an empty one."""
    return not name or (name.startswith("ProfilerStep#") and span_role[name] == Role.STEP.value)


def _other(name: str) -> str:
    return name if name.startswith("nccl:") else _OTHERS.get(role_of(name), name)


def with_few_names(parts: list[Rows]) -> list[Rows]:
    return FewNames().apply(parts)
