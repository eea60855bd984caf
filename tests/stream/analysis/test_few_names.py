"""A digest stays small however many names its annotations have, and its totals stay exact."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from kinestream.stream.analysis.tables.few_names import MOST_NAMES, _family
from kinestream.stream.model.latencies import family_of
from kinestream.stream.results.describe import describe_spans

from tests.activities import SECOND, Driver, annotation

COUNT = 20_000


def test_light_names_are_counted_together_and_heavy_ones_and_steps_are_kept():
    starts, letters = np.arange(COUNT) * 100, str.maketrans("0123456789", "ghijklmnop")
    driver = Driver()
    driver.ship(
        SECOND,
        annotation([f"request {number}" for number in range(COUNT)], starts, starts + 20),
        annotation([str(number).translate(letters) for number in range(COUNT)], starts, starts + 9),
        annotation([f"ProfilerStep#{number}" for number in range(COUNT)], starts, starts + 1),
        annotation("save", 0, SECOND, tid=2),
        final=True,
    )
    digest = driver.total
    assert max(len(table.names) for table in digest.tables.values()) <= 3 * MOST_NAMES
    counts = {span.name: span.count for span in describe_spans([digest.tables], 3)}
    assert counts == {"save": 1, "request N": COUNT, "other": COUNT}
    assert len(digest.steps) == COUNT


@given(st.text("019afxGPT -_.#", max_size=40))
def test_the_quick_way_finds_the_same_family(name):
    assert _family(name) == family_of[name]
