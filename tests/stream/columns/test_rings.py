"""Rings that are searched by id."""

import numpy as np
import pytest
from kinestream.stream.columns.rings import GrowingIdTable
from kinestream.stream.model.rows import Rows


@pytest.mark.parametrize(("apart_ns", "kept"), [(0, 64), (40, 33), (200, 16)])
def test_table_grows_to_keep_a_period_and_no_further_than_its_limit(apart_ns, kept):
    table = GrowingIdTable(64, 100, "id", "start_ns")
    for at, ids in enumerate(np.arange(1, 201).reshape(-1, 10)):
        table.add_at(Rows.of(id=ids, start_ns=7 * ids), at * apart_ns)
    ids = np.arange(1, 201)
    found = table.get("start_ns", table.find(ids), 0 * ids)
    assert found.tolist() == [0] * (200 - kept) + (7 * ids[-kept:]).tolist()
