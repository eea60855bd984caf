"""Which activities a search or a row of a table stands for."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ....stream.analysis.ranks.collective_names import with_collectives_as_ops
from ....stream.analysis.tables.declarations import LISTED
from ....stream.columns.memo import factorize
from ....stream.columns.table import Array
from ....stream.model.kinds import Kind
from ....stream.model.rows import NO_ROWS, Rows
from ....stream.model.sampling import NOT_OBSERVED
from ....stream.model.text import kernel_label, short_label
from ....stream.results.describe import label_of

_SUMMINGS = {name: table.summing or table.summed_like for name, table in LISTED.items()}
SEARCHABLE = {name: summing for name, summing in _SUMMINGS.items() if summing and summing.row_of}
# What a match needs, whether or not it is drawn. An op's name can depend on its annotation.
COLUMNS = ("annotation", "probability", *(summing.columns[0] for summing in SEARCHABLE.values()))


class Match(NamedTuple):
    """Names that hold the text in any case. With a `table`, the calls in the row of that label."""

    text: str = ""
    table: str = ""

    def __bool__(self) -> bool:
        return bool(self.text or self.table)

    def keep(self, rows: Rows) -> Rows:
        if not self.table:
            rows = rows.where(rows["kind"] != Kind.COUNTER.value)
            return rows.where(_fitting(rows["name"], self._holds_text))
        summing = SEARCHABLE[self.table]
        column, row_of = summing.columns[0], summing.row_of or str
        if "count" in rows.columns and column != "name":  # an outline, which has lost the links
            return NO_ROWS
        rows = rows.where(rows.is_kind(summing.kinds))
        if column == "op":  # as the sums have it
            rows = with_collectives_as_ops(rows)
            ops = rows["op"].copy()
            ops[rows["probability"] == 0] = NOT_OBSERVED
            return rows.where(_fitting(ops, lambda op: self._is_row(row_of(op))))
        return rows.where(_fitting(rows[column], lambda text: self._is_row(row_of(text))))

    def _is_row(self, name: str) -> bool:
        return label_of(self.table, name) == self.text

    def _holds_text(self, name: str) -> bool:
        is_label = self.text[-9:-8] == "#" and self.text in (kernel_label(name), short_label(name))
        return is_label or self.text.casefold() in name.casefold()


def _fitting(texts: Array, fits: Callable[[str], bool]) -> Array:
    distinct, index = factorize(texts)
    return np.array([*map(fits, distinct)], np.bool_).take(index)
