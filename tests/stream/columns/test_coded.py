"""A table whose texts are codes behaves as one that has the texts."""

import pickle
import random

import numpy as np
import pytest
from kinestream.stream.columns.coded import Coded
from kinestream.stream.columns.memo import factorize
from kinestream.stream.model.rows import COLUMNS, Rows


def listed(rows):
    return list(rows.tuples(*(name for name in COLUMNS if name != "gb_per_s")))


def some_rows(dice):
    size, texts = dice.choice([1, 3, 2000]), [f"n{at}" for at in range(dice.choice([1, 5, 900]))]
    columns = {name: dice.choices(texts, k=size) for name in ("name", "op", "category")}
    columns |= {"pid": [7] * size, "kind": dice.choices(range(5), k=size)}
    return Rows.of(**dict(dice.sample(list(columns.items()), dice.randrange(1, 6))))


@pytest.mark.parametrize("seed", range(40))
def test_any_sequence_of_operations_gives_the_same_rows(seed):
    dice, masks = random.Random(seed), np.random.default_rng(seed)
    coded = (plain := some_rows(dice)).coded()
    for _ in range(6):
        other, mask = some_rows(dice), masks.random(len(plain)) < dice.random()
        index, first = masks.permutation(len(plain)), dice.randrange(len(plain) + 1)
        match dice.randrange(5):
            case 0:
                plain = Rows.concat([plain, other])
                coded = Rows.concat([coded, dice.choice([other, other.coded()])])
            case 1:
                plain, coded = plain.where(mask), coded.where(mask)
            case 2:
                plain, coded = plain.take(index), coded.take(index)
            case 3:
                plain, coded = plain.between(first, len(plain)), coded.between(first, len(coded))
            case 4:
                coded = pickle.loads(pickle.dumps(coded.coded().compact()))
        assert listed(coded) == listed(plain) == listed(coded.expanded())
        texts, at = factorize(coded.held("name"))
        assert [texts[own] for own in at] == plain["name"].tolist()
        assert set(texts) == set(plain["name"])


def test_more_texts_than_two_bytes_can_number():
    halves = [np.array([f"{half} {at}" for at in range(40_000)], object) for half in "ab"]
    assert (Coded.concat([*map(Coded.of, halves)]).expanded() == np.concatenate(halves)).all()


def test_a_few_rows_do_not_keep_all_texts_alive():
    rows = Rows.of(name=[f"n{at}" for at in range(100)] * 10).coded()
    assert rows.nbytes == 2 * 1000 + 8 * 100 and rows.between(0, 3).nbytes == 8 * 3
