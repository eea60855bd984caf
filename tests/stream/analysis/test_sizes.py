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


def as_outer_span(number, size, start, end):
    yield from as_tokens(number, size, start, end)
    yield annotation("prefill", start + 1000, end - 1000, id=end)


def as_part_not_cached(number, size, start, end):
    cached = random.Random(number).choice([0, 0, 500, 4000])
    fields = stated(tokens=size + cached, cached_tokens=cached)
    yield annotation("request", start, end, id=number + 1, metadata=fields)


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


@pytest.mark.parametrize("show", [as_outer_span, as_part_not_cached])
def test_a_size_can_be_that_of_the_span_around_it_or_a_difference(show):
    draw = random.Random(3)
    sizes = [round(10 * 1000 ** draw.random()) for _ in range(300)]
    sizes[250] = 12
    assert serve(show, sizes, {250: 300}) == [250]


def test_inputs_that_come_sorted_by_length_are_healthy():
    assert serve(as_tokens, [round(10 * 1.04**number) for number in range(180)]) == []


def test_a_training_step_is_not_slow_for_a_batch_that_its_span_says_is_long():
    def show(number, size, start, end):
        yield annotation(f"ProfilerStep#{number}", start, end)
        yield from as_tokens(number, size, start + 1000, end - 1000)

    sizes = [1500 if number in (33, 47, 90) else 30 + number * 7 % 30 for number in range(120)]
    assert serve(show, sizes) == []
    assert serve(show, sizes, {70: 1500}) == [70]


def test_a_number_that_says_nothing_of_the_size_hides_no_stall():
    def show(number, _, start, end):
        draw = random.Random(number)
        flags = {flag: draw.random() < 0.5 for flag in "abcdef"}
        fields = stated(id=number, user=draw.randrange(10**6), at=number * 1.5, **flags)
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


@pytest.mark.parametrize("show", [as_tokens, as_steps])
@pytest.mark.parametrize(("hiccups", "told"), [([60], [90]), ([40, 60], [])])
def test_one_hiccup_hides_no_stall_and_a_second_raises_the_bar(show, hiccups, told):
    """The usual time is 101 ms. A hiccup takes 2.7 times that, and the stall 3.6 times."""
    assert serve(show, [80] * 120, dict.fromkeys(hiccups, 175) | {90: 265}) == told
