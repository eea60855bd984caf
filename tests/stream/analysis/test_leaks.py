"""Planted leaks and their healthy twins, as made-up readings."""

import math
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from kinestream.stream.analysis.incidents.growth import Trend
from kinestream.stream.analysis.incidents.leaks import LeakDetector
from kinestream.stream.analysis.incidents.memory_watch import MemoryWatch
from kinestream.stream.analysis.incidents.tracker import IncidentTracker
from kinestream.stream.analysis.tables.readings import ALLOCATOR, LEAK_SECONDS_LEFT, readings_in
from kinestream.stream.link.steps import STEP_TID
from kinestream.stream.model.digest import Digest, Step
from kinestream.stream.model.extent import CPU
from kinestream.stream.model.host import LIMITS, MEMORY, Limit, Memory, host_rows
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.metadata import encode_metadata
from kinestream.stream.model.process import COLLECTOR, Process
from kinestream.stream.wire.nats.packed_digests import pack_digest, unpack_digest

from tests.activities import SECOND, Driver, annotation, metrics_sink, span

MB, GB = 10**6, 10**9
BASE, ROOM = 500 * MB, 8 * GB


def host(at_ns, grown, workers=0, taken=None, mapped=None, limit="cgroup", ranks=1, room=ROOM):
    """`grown` bytes in the process itself, and `taken` of the room by all who share it."""
    grown, workers = int(grown), int(workers)
    mapped = 4 * GB + int(grown if mapped is None else mapped)
    free = max(int(room - (grown + workers if taken is None else taken)), 0)
    memory = Memory(BASE + grown, mapped, workers, 8 * GB + workers)
    return host_rows(1, at_ns, {MEMORY: memory, LIMITS[limit]: Limit(BASE + room, free, ranks)})


def gpu(at_ns, allocated, reserved):
    values = {"allocated bytes": int(allocated), "reserved bytes": int(reserved)}
    return span(ALLOCATOR, at_ns, at_ns, Kind.COUNTER, device=0, metadata=encode_metadata(values))


class Job:
    """`reading` gets a time and the same in seconds. Each incident is kept with its second."""

    def __init__(self, reading, seconds, steps_per_s=10):
        process = Process(1, header={"deviceProperties": [{"id": 0, "totalGlobalMem": 80 * GB}]})
        self.memory, self.told, self.gauge = MemoryWatch(process), [], {}
        detector, step_ns, done = (
            LeakDetector(SimpleNamespace(memory=self.memory)),
            SECOND / steps_per_s,
            0,
        )
        for second in range(1, seconds + 1):
            parts, numbers = (
                [reading(second * SECOND - 1, second)],
                range(done, int(second * steps_per_s)),
            )
            steps = [Step(n, int(n * step_ns), int((n + 1) * step_ns), {}, False) for n in numbers]
            digest = Digest((second - 1) * SECOND, second * SECOND, {}, readings_in(parts), steps)
            self.memory.add(digest, parts)
            news, done = SimpleNamespace(digest=digest, is_final=second == seconds), numbers.stop
            self.told += [(second, incident) for incident in detector.check(news)]
            if (LEAK_SECONDS_LEFT, CPU) in digest.readings:
                self.gauge[second] = digest.readings[LEAK_SECONDS_LEFT, CPU]

    @property
    def leak(self):
        ((second, incident),) = self.told
        return SimpleNamespace(second=second, text=incident.text, **incident.details)


@pytest.mark.parametrize("seed", range(12))
def test_any_leak_is_told_once_with_its_rate_before_it_reaches_the_limit(seed):
    chance = random.Random(seed)
    lasts_s, begins_s = chance.randint(15, 200), chance.choice([0, 0, 60])
    steps_per_s = chance.choice([0.5, 3, 40]) if lasts_s > 80 else 10
    rate, stair = ROOM / lasts_s, chance.choice([1, ROOM / 100])
    noise, limit = chance.choice([0, ROOM / 100]), chance.choice([*LIMITS])

    def reading(at_ns, second):
        leaked = max(second - begins_s, 0) * rate // stair * stair
        return host(at_ns, leaked + chance.random() * noise, limit=limit)

    job = Job(reading, begins_s + lasts_s, steps_per_s)
    left_s = begins_s + lasts_s - job.leak.second
    assert left_s >= lasts_s / 6
    assert job.leak.seconds_left == pytest.approx(left_s, rel=0.2, abs=1)
    assert job.leak.bytes_per_s == pytest.approx(rate, rel=0.1)
    assert job.leak.bytes_per_step == pytest.approx(rate / steps_per_s, rel=0.1)
    assert (job.leak.limit, job.leak.limit_bytes, job.leak.device) == (limit, BASE + ROOM, None)
    assert min(job.gauge) == job.leak.second and job.gauge[max(job.gauge)] < left_s


# Of the time from 0 to 1: how much of its most it holds.
HEALTHY = {
    "a cache that fills": lambda time: min(time / 0.4, 1),
    "a cache that fills late": lambda time: min(time / 0.8, 1),
    "a cache that misses ever less": lambda time: 1 - math.exp(-3 * time),
    "an allocator": lambda time: math.log1p(50 * time) / math.log(51),
    "warm-up": lambda time: min(time / 0.05, 1),
    "epochs": lambda time: time * 3.999 % 1,
    "collections": lambda time: time * 9.999 % 1,
    "two evaluations": lambda time: ((time > 0.3) + (time > 0.95)) / 2,
}


@pytest.mark.parametrize("shape", HEALTHY)
@pytest.mark.parametrize("seed", range(4))
def test_healthy_memory_is_no_leak(shape, seed):
    chance = random.Random(seed)
    seconds, most = chance.randint(20, 150), chance.uniform(0.05, 0.45) * ROOM
    noise, holder = most * chance.choice([0, 0.02]), chance.choice(["grown", "workers"])

    def reading(at_ns, second):
        size = most * HEALTHY[shape](second / seconds) + chance.random() * noise
        return host(at_ns, **{"grown": 0, holder: size})

    job = Job(reading, seconds)
    assert not job.told and not job.gauge


def test_a_cache_as_fast_as_a_leak_may_take_two_thirds_of_the_room():
    assert not Job(lambda at, second: host(at, min(second / 30, 2 / 3) * ROOM), 60).told


def test_growth_that_stops_near_the_limit_is_taken_back_and_its_next_epoch_is_no_news():
    job = Job(lambda at, second: host(at, min(second % 100 / 50, 0.9) * ROOM), 290)
    (began, leak), (ended, end) = job.told
    assert (leak.type, end.type, leak.start_ns) == ("leak", "leak_ended", end.start_ns)
    assert began < 45 < ended < 70 and [*job.gauge] == [*range(began, ended)]


def test_growth_far_from_the_limit_is_told_at_the_end():
    job = Job(lambda at, second: host(at, 40 * MB * second), 10)
    assert (job.leak.second, job.leak.bytes_per_step) == (10, 4 * MB)
    assert "4.0 MB a step" in job.leak.text and not job.gauge
    assert job.memory.host_growth().size_bytes == BASE + 400 * MB


def test_memory_that_has_levelled_off_was_not_growing_just_now():
    assert not Job(lambda at, second: host(at, 40 * MB * min(second, 10)), 14).memory.host_growth()


def test_a_buffer_that_was_allocated_ahead_may_fill_until_the_end():
    assert not Job(lambda at, second: host(at, 40 * MB * second, mapped=0), 30).told


def test_a_slow_leak_is_told_after_an_hour():
    job = Job(lambda at, second: host(at, 100_000 * second), 3700, steps_per_s=0.1)
    assert 3600 < job.leak.second < 3700 and "21 hours" in job.leak.text


def test_workers_leak_too():
    leak = Job(lambda at, second: host(at, 0, workers=ROOM / 40 * second), 39).leak
    assert leak.holder == "workers" and leak.second < 35 and "DataLoader workers" in leak.text


def test_untouched_memory_counts_against_the_address_space():
    def reading(at_ns, second):
        return host(at_ns, 0, taken=ROOM / 40 * second, limit="RLIMIT_AS")

    leak = Job(reading, 39).leak
    assert (leak.holder, leak.seconds_left) == ("address space", 40 - leak.second)


@pytest.mark.parametrize(("ranks", "is_told"), [(8, True), (1, False)])
def test_the_other_ranks_of_a_cgroup_count_and_strangers_do_not(ranks, is_told):
    def reading(at_ns, second):
        return host(
            at_ns, ROOM / 800 * min(second, 80), taken=ROOM / 100 * min(second, 80), ranks=ranks
        )

    job = Job(reading, 95)
    assert bool(job.told) == is_told
    assert not is_told or job.gauge[77] == pytest.approx(23)


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("leaks", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_on_a_gpu_a_leak_shows_through_the_activations_of_a_step(seed, leaks, is_cached):
    chance, lasts_s = random.Random(seed), 600

    def reading(at_ns, second):
        leaked = 30 * GB * second / lasts_s
        allocated = 20 * GB + leaked * leaks + max(chance.uniform(-10, 30), 0) * GB
        # With no leak, fragments make it reserve as much.
        return gpu(at_ns, allocated, 80 * GB if is_cached else 50 * GB + leaked)

    job = Job(reading, lasts_s, steps_per_s=2)
    assert bool(job.told) == leaks
    if leaks:
        assert (job.leak.device, job.leak.limit_bytes) == (0, 80 * GB) and job.leak.second < 560
        assert job.leak.bytes_per_step == pytest.approx(25 * MB, rel=0.15)


@pytest.mark.parametrize("seed", range(20))
def test_an_allocator_that_reserves_more_in_a_short_run_is_no_leak(seed):
    chance = random.Random(seed)

    def reading(at_ns, second):
        return gpu(at_ns, (20 + max(chance.uniform(-10, 30), 0)) * GB, (50 + second / 4) * GB)

    assert not Job(reading, chance.randint(6, 40)).told


def test_a_short_leak_on_a_gpu_is_told_at_the_end():
    leak = Job(lambda at, second: gpu(at, 40 * MB * second, 40 * MB * second + GB), 10).leak
    assert (leak.device, leak.bytes_per_step) == (0, 4 * MB) and "GPU 0" in leak.text


def test_a_week_of_readings_takes_little_room_and_a_new_leak_still_shows():
    trend = Trend()
    for step in range(0, 600_000, 20):
        trend.add(step, step * SECOND, GB)
    for step in range(600_000, 600_400, 20):
        trend.add(step, step * SECOND, GB + (step - 600_000) * MB)
    assert len(trend._samples) < 250
    assert trend.growth().bytes_per_step == pytest.approx(MB)


@pytest.mark.parametrize("leaking", [range(4), [2]])
def test_a_hub_tells_one_leak_for_the_job_and_has_its_metrics(leaking):
    ranks = [Driver(Process(n, rank=n, world_size=4, job="j", origin=COLLECTOR)) for n in range(4)]
    hub, metrics, told = IncidentTracker(), metrics_sink(), []
    for second in range(1, 20):
        for rank, driver in enumerate(ranks):
            at_ns = second * SECOND
            step = annotation(f"ProfilerStep#{second}", at_ns - SECOND, at_ns, tid=STEP_TID)
            batch = driver.ship(
                at_ns, step, host(at_ns - 1, ROOM / 20 * second * (rank in leaking))
            )
            digest = unpack_digest(pack_digest(batch.digest))
            news = hub.add(batch := replace(batch, digest=digest))
            metrics.add(replace(batch, incidents=tuple(new.incident for new in news)))
            told += news
    assert [(one.type, one.rank) for one in told] == [("leak", leaking[0])]
    assert told[0].details.get("seen_by", [2]) == [*leaking]
    lines = [line.split() for line in metrics.snapshot()().decode().splitlines()]
    assert (
        sum(float(line[1]) for line in lines if line[0].startswith("kinestream_leaks_total")) == 1
    )
    left = [float(line[1]) for line in lines if line[0].startswith("kinestream_leak_seconds_left")]
    assert left == pytest.approx([1] * len(leaking))
    assert not [line for line in lines if line[0].startswith("kinestream_user_value")]
