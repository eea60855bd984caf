"""A request or a server's step is judged against its size. Stalls are planted."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kinestream.stream.analysis.incidents.tracker import IncidentTracker
from kinestream.stream.link.steps import CALL, STEP_TID
from kinestream.stream.model.metadata import encode_metadata, join_metadata

from tests.activities import MS, SECOND, Driver, annotation, kernel


def stated(**fields):
    return encode_metadata(fields)


def as_tokens(number, size, start, end):
    yield annotation("request", start, end, id=number + 1, metadata=stated(id=number, tokens=size))


def as_inner_span(number, size, start, end):
    yield annotation("request", start, end, id=number + 1)
    inner_ns = (20 + size) * MS // 2
    yield annotation("generate", end - inner_ns, end, metadata=stated(prompt_tokens=size), id=end)


def as_launches(number, size, start, end):
    yield annotation("request", start, end, id=number + 1)
    launches = [start + 1000 * at for at in range(1, size // 5)]
    yield kernel("decode", launches, [at + 500 for at in launches])


def as_steps(number, size, start, end):
    notes = join_metadata(CALL, stated(tokens=size, graph=size < 30))
    yield annotation(f"ProfilerStep#{number}", start, end, tid=STEP_TID, metadata=notes)


def serve(show, sizes, stalls_ms=(), seed=0):
    """Returns the numbers of the requests that were told."""
    driver, draw, now, rows, starts = Driver(), random.Random(seed), SECOND, [], []
    for number, size in enumerate(sizes):
        time_ms = (20 + size + size**2 / 5000) * draw.lognormvariate(0, 0.1)
        start, now = now + MS, now + MS + round((time_ms + dict(stalls_ms).get(number, 0)) * MS)
        starts.append(start)
        rows += show(number, size, start, now)
        if number % 20 == 19:
            driver.ship(now, *rows)
            rows = []
    driver.ship(now + SECOND, *rows, final=True)
    tracker = IncidentTracker()
    told = [incident for batch in driver.batches for incident in tracker.add(batch)]
    return [starts.index(incident.start_ns) for incident in told]


@pytest.mark.parametrize("show", [as_tokens, as_inner_span, as_launches, as_steps])
@settings(max_examples=4)
@given(seed=st.integers(0, 10**6))
def test_a_short_stall_is_told_among_sizes_from_10_to_10000_and_no_long_prompt_is(show, seed):
    draw = random.Random(seed)
    sizes = [round(10 * 1000 ** draw.random()) for _ in range(200)]
    sizes[150] = 12
    assert serve(show, sizes, {150: 150}, seed) == [150]
    assert serve(show, sizes, {}, seed) == []


@pytest.mark.parametrize("show", [as_tokens, as_inner_span, as_launches, as_steps])
def test_the_first_long_prompt_is_no_incident_and_a_stall_in_a_later_one_is(show):
    sizes = [2000 if number % 25 == 24 else 10 + number * 7 % 30 for number in range(260)]
    assert serve(show, sizes) == []
    assert serve(show, sizes, {249: 20_000}) == [249]


def test_a_number_that_says_nothing_of_the_size_hides_no_stall():
    def show(number, _, start, end):
        fields = stated(id=number, user=random.Random(number).randrange(10**6), at=number * 1.5)
        yield annotation("request", start, end, id=number + 1, metadata=fields)

    assert serve(show, [0] * 100, {70: 150}) == [70]


@pytest.mark.parametrize(("queued_ms", "told"), [(900, []), (0, [50])])
def test_time_in_a_queue_is_not_the_requests_own(queued_ms, told):
    def show(number, _, start, end):
        fields = stated(**{"Queued ns": queued_ms * MS * (number == 50)})
        yield annotation("request", start, end, id=number + 1, metadata=fields)

    assert serve(show, [0] * 60, {50: 900}) == told


def test_a_burst_of_large_batches_is_no_slowdown():
    sizes = [30 + number % 50 for number in range(600)]
    assert serve(as_steps, [*sizes, *(size * 4 for size in sizes[:200]), *sizes[:200]]) == []


def test_short_delays_are_told_twice_and_then_taken_for_the_hosts_noise():
    stalls = {300: 65, 420: 85, 490: 70, 610: 90, 700: 400}
    assert serve(as_tokens, [0] * 720, stalls) == [300, 420, 700]
