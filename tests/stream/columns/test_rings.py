"""Rings that are searched by id."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kinestream.stream.columns.rings import GrowingIdTable, IdTable
from kinestream.stream.model.rows import Rows


@pytest.mark.parametrize(("apart_ns", "kept"), [(0, 64), (40, 33), (200, 16)])
def test_table_grows_to_keep_a_period_and_no_further_than_its_limit(apart_ns, kept):
    table = GrowingIdTable(64, 100, "id", "start_ns")
    for at, ids in enumerate(np.arange(1, 201).reshape(-1, 10)):
        table.add_at(Rows.of(id=ids, start_ns=7 * ids), at * apart_ns)
    ids = np.arange(1, 201)
    found = table.get("start_ns", table.find(ids), 0 * ids)
    assert found.tolist() == [0] * (200 - kept) + (7 * ids[-kept:]).tolist()


_IDS = st.builds(lambda low, high: low + (high << 10), st.integers(0, 3), st.integers(0, 9))


@given(st.lists(st.lists(_IDS, min_size=1, max_size=8), max_size=12))
def test_every_row_that_is_held_is_found_however_the_ids_collide(batches):
    table, added = IdTable(8, "id", "start_ns", spread=2), []
    asked = np.array([low + (high << 10) for low in range(4) for high in range(10)])
    for ids in batches:
        table.add(Rows.of(id=ids, start_ns=np.arange(len(ids)) + len(added)))
        added += ids
        latest = {key: at for at, key in list(enumerate(added))[-8:]}
        found = table.get("start_ns", table.find(asked), np.full(len(asked), -1))
        assert found.tolist() == [latest.get(key, -1) for key in asked.tolist()]
