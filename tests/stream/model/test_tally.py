"""Tables add up by name, whichever objects their names are."""

import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from kinestream.stream.model.digest import Digest
from kinestream.stream.model.tally import Tally, merge
from kinestream.stream.recording.digest_history import DigestHistory

_ROW = st.lists(st.integers(0, 1 << 59), min_size=4, max_size=4)


@given(st.lists(st.dictionaries(st.sampled_from("abcdef"), _ROW), min_size=1, max_size=6))
def test_a_merge_has_exact_sums_and_the_longest_of_each_name(parts):
    expected = {}
    for name, row in (item for part in parts for item in part.items()):
        count, time_ns, *longest = expected.get(name, [0] * 4)
        expected[name] = [count + row[0], time_ns + row[1], *max(longest, row[2:])]
    rows = [np.array([*part.values()], np.int64).reshape(-1, 4) for part in parts]
    merged = merge(map(lambda names, own: Tally([*names], own[:, :2], own[:, 2:]), parts, rows))
    found = zip(merged.names, np.hstack([merged.values, merged.longest]).tolist(), strict=True)
    assert [*found] == [*expected.items()]


def test_memory_holds_each_name_once_though_every_digest_has_its_own_copy():
    names = [f"kernel {number}" for number in range(20)]
    sent = pickle.dumps({("kernels", 0): Tally(names, np.ones((20, 2), np.int64))})
    history = DigestHistory(100)
    for at in range(0, 500, 10):
        history.add(Digest(at, at + 9, pickle.loads(sent)), 100)
    periods = [history.between((at, at)).digests.tables["kernels", 0] for at in range(0, 500, 10)]
    # The cache can start over once.
    assert len({id(name) for tally in periods for name in tally.names}) <= 2 * len(names)
    assert history.between(None).digests.tables["kernels", 0].column() == dict.fromkeys(names, 50)
