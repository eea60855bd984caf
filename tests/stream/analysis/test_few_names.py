"""A flood of names costs bounded work, hides nothing, and leaves other jobs' answers alone."""

import pickle
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kinestream.stream.analysis.incidents.slow import span_times
from kinestream.stream.analysis.tables import few_names
from kinestream.stream.analysis.tables.classify import span_role
from kinestream.stream.analysis.tables.few_names import (
    FEWEST_NEW,
    FIRST_NAMES,
    MOST_FAMILIES,
    MOST_NAMES,
    NAMES_PER_SECOND,
)
from kinestream.stream.model.extent import CPU
from kinestream.stream.model.latencies import families_of, family_of
from kinestream.stream.model.process import COLLECTOR, Process
from kinestream.stream.model.rows import Rows
from kinestream.stream.results.describe import describe_spans
from kinestream.tools.bench.name_cost import FORMS

from tests.activities import SECOND, Driver, annotation, kernel

COUNT, MS = 20_000, 10**6
WORDS = FORMS["no digits"]


def flood(second, name_of, count=1000, length_ns=2000):
    """Annotations with a kernel each, in the first tenth of this second."""
    numbers = np.arange(count) + second * count
    names, starts = [*map(name_of, numbers.tolist())], second * SECOND + np.arange(count) * 10_000
    work = kernel("gemm", starts + 100, starts + 1100, annotation=names)
    return Rows.concat([annotation(names, starts, starts + length_ns, id=numbers + 1), work])


def flooded(name_of, process=None, seconds=7):
    """A driver whose allowance for unseen names is used up."""
    driver = Driver(process)
    for second in range(1, seconds):
        driver.ship((second + 1) * SECOND, flood(second, name_of))
    driver.batches.clear()
    return driver


def test_light_names_are_counted_together_and_heavy_ones_and_steps_are_kept():
    starts, driver = np.arange(COUNT) * 100, Driver()
    driver.ship(
        SECOND,
        annotation([f"request {number}" for number in range(COUNT)], starts, starts + 20),
        annotation([WORDS(number) for number in range(COUNT)], starts, starts + 9),
        annotation([f"ProfilerStep#{number}" for number in range(COUNT)], starts, starts + 1),
        annotation("save", 0, SECOND, tid=2),
        final=True,
    )
    digest = driver.total
    assert max(len(own.names) for own in digest.tables.values()) <= MOST_NAMES + 2 * MOST_FAMILIES
    counts = {span.name: span.count for span in describe_spans([digest.tables], 3)}
    assert counts == {"save": 1, "request N": COUNT, "other": COUNT}
    assert len(digest.steps) == COUNT


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("count", [500, 5000])
def test_the_work_by_name_does_not_grow_with_the_unseen_names(form, count, monkeypatch):
    driver, judged = flooded(FORMS[form]), []
    add = span_times._Family.choose
    monkeypatch.setattr(span_times._Family, "choose", lambda *own: judged.append(1) or add(*own))
    caches = span_role, family_of, span_times._is_judged
    for cache in caches:
        cache.clear()
    rows = flood(7, lambda number: FORMS[form](10**6 + number), count)
    digest = driver.ship(8 * SECOND, rows).digest
    # Only the paths have families that come again.
    most = NAMES_PER_SECOND + 2 * FEWEST_NEW + MOST_FAMILIES * (form == "a path") + 8
    assert max(len(own.names) for own in digest.tables.values()) <= most
    assert 0 < len(judged) <= most
    assert max(map(len, caches)) <= 3 * most
    assert digest.tables["spans", CPU].values.sum(axis=0).tolist() == [count, 2000 * count]
    assert digest.tables["annotations", 0].values.sum(axis=0).tolist() == [count, 1000 * count]


@pytest.mark.parametrize(
    ("name_of", "count"),
    [
        (lambda number: f"model.layers.{number % 2000}.mlp", 2000),
        (lambda number: WORDS(number % (FIRST_NAMES - 96)), 1000),  # a step of four seconds
        (FORMS["a UUID"], NAMES_PER_SECOND),
    ],
)
def test_an_ordinary_job_keeps_every_name(name_of, count):
    limit = few_names.FewNames()
    for second in range(1, 150):
        parts = [flood(second, name_of, count), annotation(f"ProfilerStep#{second}", 0, 1)]
        assert all(map(lambda one, other: one is other, limit.apply(parts), parts))


def test_what_is_remembered_is_bounded_and_can_move_to_another_process():
    limit, sizes = few_names.FewNames(), []
    for second in range(1, 400):
        limit.apply([flood(second, lambda number: WORDS(10**6 + number), 200)])
        sizes.append(len(pickle.dumps(limit)))
    assert max(sizes[200:]) <= 1.1 * max(sizes[:200])
    parts = [flood(400, WORDS)]
    ((moved,), (stayed,)) = (own.apply(parts) for own in (pickle.loads(pickle.dumps(limit)), limit))
    assert moved["name"].tolist() == stayed["name"].tolist() != parts[0]["name"].tolist()


def test_a_light_name_that_begins_in_a_flood_is_shown_from_its_second_digest():
    driver = flooded(WORDS)
    for second in (7, 8):
        light = annotation("tick", second * SECOND, second * SECOND + 1, tid=2)
        batch = driver.ship((second + 1) * SECOND, flood(second, WORDS), light)
    assert "tick" in {span.name for span in describe_spans([batch.digest.tables], 1000)}


def test_a_flood_hides_no_step_no_loader_and_no_collective():
    driver = flooded(WORDS, Process(1, world_size=2, origin=COLLECTOR))
    starts = 7 * SECOND + 500 * MS + np.arange(300) * 10_000
    driver.ship(
        9 * SECOND,
        flood(7, WORDS),
        annotation([f"load batch of {WORDS(at)}" for at in range(300)], starts, starts + 7),
        annotation([f"{WORDS(at)} (dynamo_timed)" for at in range(300)], starts + 10, starts + 15),
        annotation("ProfilerStep#3", starts[0], starts[0] + 1, tid=2),
        annotation("gloo:all_gather", starts[0], starts[0] + 1, tid=3),
        kernel("ncclDevKernel_Generic", 8 * SECOND, 8 * SECOND + 1, annotation="nccl:broadcast"),
        final=True,
    )
    idle = driver.table("idle")
    assert (idle["data_loading:"], idle["compilation:"]) == (300 * 7, 300 * 5)
    assert [step.number for step in driver.total.steps] == [3]
    assert {call.name for call in driver.total.collectives} == {"allgather", "broadcast"}


@pytest.mark.parametrize(("length_ms", "slow"), [(800, ["request 0"]), (1, [])])
def test_a_slow_request_in_a_flood_is_told_by_its_name(length_ms, slow):
    driver = flooded(FORMS["a number"])
    own = annotation("request 0", 7 * SECOND, 7 * SECOND + length_ms * MS, tid=2)
    driver.ship(8 * SECOND, flood(7, FORMS["a number"]), own, final=True)
    assert [incident.details["span"] for incident in driver.total.incidents] == slow


def test_unrelated_names_that_are_counted_together_are_not_compared():
    driver = flooded(WORDS)
    driver.ship(8 * SECOND, flood(7, WORDS, length_ns=800 * MS), final=True)
    assert not driver.total.incidents


_PLAINLY = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![0-9a-z])(?=[a-f]*[0-9])[0-9a-f]{8,}(?![0-9a-z])"
    r"|(?<=[a-z])(?P<in_a_word>[0-9]{1,2})(?=[a-z])(?!x[0-9])|[0-9]+(\.[0-9]+)?",
    re.IGNORECASE,
)
_PIECES = [*"019afFxXGP -_.#", "abcdef", "1234", " 3fa85f64-5717-4562-b3fc-2c963f66afa6 ", "q" * 90]


@given(st.lists(st.sampled_from(_PIECES), max_size=11).map("".join))
def test_the_quick_ways_find_the_same_family_as_a_plain_pattern(name):
    family = _PLAINLY.sub(lambda found: found["in_a_word"] or "N", name)
    assert [family_of[name], *families_of([name])] == [family, family]
