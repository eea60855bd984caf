"""Arrays in the region keep their contents, whatever is made, resized and freed around them."""

import contextvars
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from kinestream.stream.columns.region import trim_region, use_region
from numpy._core.multiarray import get_handler_name


def in_region(work, *arguments):
    return contextvars.Context().run(lambda: (use_region(), work(*arguments))[1])


def churn(seed):
    dice, held = random.Random(seed), {}
    for mark in range(1, 1500):
        size = dice.choice([0, 1, 8191, 8192, 8193, dice.randrange(200_000)])
        held[mark] = array = np.zeros(size, np.uint32)
        assert not array.any() and get_handler_name(array) == "kinestream"
        array += mark
        if dice.random() < 0.2:
            array.resize(dice.randrange(1, 200_000), refcheck=False)
            assert (array[:size] == mark).all() and not array[size:].any()
            array[:] = mark
        if dice.random() < 0.02:
            trim_region()
        if len(held) > 30:
            assert (held.pop(gone := dice.choice(list(held))) == gone).all()
    return len(held)


def test_threads_do_not_overwrite_each_others_arrays():
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda seed: in_region(churn, seed), range(4))) == [30] * 4
    assert get_handler_name() != "kinestream"


def test_room_is_used_again_and_a_full_region_falls_back_on_the_heap():
    def addresses():
        arrays = [np.empty(30 << 20, np.uint8) for _ in range(20)]  # which is more than it holds
        for mark, array in enumerate(arrays):
            array[0] = array[-1] = mark
        assert all(array[0] == array[-1] == mark for mark, array in enumerate(arrays))
        return [array.ctypes.data for array in arrays[:8]]

    assert in_region(addresses) == in_region(addresses)
