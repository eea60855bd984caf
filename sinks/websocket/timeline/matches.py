"""Which activities a search or a row of a table stands for."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ....stream.analysis.ranks.collective_names import with_collectives_as_ops
from ....stream.analysis.tables.summing import without_step_number
from ....stream.columns.memo import factorize
from ....stream.columns.table import Array
from ....stream.model.kinds import GPU_WORK, Kind
from ....stream.model.rows import NO_ROWS, Rows
from ....stream.model.sampling import NOT_OBSERVED
from ....stream.model.text import kernel_label, short_label

TABLES = ("kernels", "ops", "annotations", "cpu_ops")
COLUMNS = ("annotation", "probability")  # that a match needs beside those which are drawn


class Match(NamedTuple):
    """Names that hold the text in any case. With a `table`, the calls in the row of that label."""

    text: str = ""
    table: str = ""

    def __bool__(self) -> bool:
        return bool(self.text or self.table)

    def keep(self, rows: Rows) -> Rows:
        if not self.table:
            return _where(rows.where(rows["kind"] != Kind.COUNTER.value), "name", self._holds_text)
        if self.table in ("kernels", "cpu_ops"):
            kind, label = (
                (Kind.KERNEL, kernel_label)
                if self.table == "kernels"
                else (Kind.CPU_OP, short_label)
            )
            own = rows.where(rows["kind"] == kind.value)
            return _where(own, "name", lambda name: label(name) == self.text)
        if "count" in rows.columns:  # an outline, which has lost the links
            return NO_ROWS
        work = rows.where(rows.is_kind(GPU_WORK))
        if self.table == "annotations":
            return _where(work, "annotation", lambda name: self._is(without_step_number(name)))
        work = with_collectives_as_ops(work)
        is_observed = work["probability"] > 0
        if self._is(NOT_OBSERVED):
            return work.where(~is_observed)
        return _where(work.where(is_observed), "op", self._is)

    def _is(self, name: str) -> bool:
        return short_label(name) == self.text

    def _holds_text(self, name: str) -> bool:
        is_label = self.text[-9:-8] == "#" and self.text in (kernel_label(name), short_label(name))
        return is_label or self.text.casefold() in name.casefold()


def _where(rows: Rows, column: str, fits: Callable[[str], bool]) -> Rows:
    names, index = factorize(rows[column])
    found: Array = np.array([*map(fits, names)], np.bool_)
    return rows.where(found.take(index))
