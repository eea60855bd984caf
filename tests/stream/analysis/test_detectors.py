"""A new detector is added in one place, waits for its stacks, and is heard of everywhere."""

import json
import runpy
from typing import get_args

import pytest
from kinestream.stream.analysis.incidents.policy import POLICIES, policy_of
from kinestream.stream.config.settings import Config
from kinestream.stream.model.incident import INCIDENT_EVENT
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.stacks import THREAD_LANES, Sample, StackProgress, stack_rows
from kinestream.stream.wire.nats.schema import PackedIncident

from tests.activities import SECOND, Driver, kernel
from tests.browsing import Tab
from tests.stores import sql
from tests.support import JOBS, eventually, read_trace, trace_paths
from tests.traces import Trace

WITH_DETECTOR = "--observer", "long_copies:observer"


@pytest.fixture
def trace(tmp_path):
    """A copy of half a second, and one of two."""
    trace = Trace()
    for start, duration in ((10**6, 500_000), (2 * 10**6, 2 * 10**6)):
        trace.add("gpu_memcpy", "Memcpy HtoD", start, duration, 0, 7, device=0, stream=7)
    return trace.write(tmp_path / "copies.json")


def test_its_incidents_reach_the_log_the_page_the_metrics_the_files_and_report(
    kinestream, trace, page
):
    options = "--speed", "max", "--linger", 99, *WITH_DETECTOR
    agent = kinestream("replay", trace, *options, PYTHONPATH=JOBS)
    agent.says("serving for")
    assert agent.metric("long_copy_incidents_total") == 1
    Tab(page, agent.url).shows("#events", "a copy dragged on")
    assert agent.stop().stderr.count("a copy dragged on") == 1

    (path,) = trace_paths(agent.folder)
    events = read_trace(path)["traceEvents"]
    recorded = [event["args"]["type"] for event in events if event["name"] == INCIDENT_EVENT]
    assert recorded == ["long_copy"]
    for query in ("select type from incidents", "select reason from kept"):
        assert sql(agent.folder, query) == [("long_copy",)]
    # These have no such detector, so they also show what becomes of a type with no policy.
    for source in (agent.folder, path):
        (told,) = json.loads(kinestream("report", source, "--json").succeeds().stdout)["incidents"]
        assert (told["type"], told["end_ns"] - told["start_ns"]) == ("long_copy", 2 * SECOND)
    assert "a copy dragged on" in kinestream("report", agent.folder).succeeds().stdout


def test_its_incidents_reach_a_hub(kinestream, trace, broker):
    url = broker().url
    hub = kinestream("serve", "--subscribe", url, *WITH_DETECTOR, PYTHONPATH=JOBS)
    options = "--speed", "max", "--no-trace", "--publish", url, *WITH_DETECTOR
    kinestream("replay", trace, *options, PYTHONPATH=JOBS).succeeds()
    hub.says("a copy dragged on")
    eventually(lambda: hub.is_ready() and hub.metric("long_copy_incidents_total") == 1)
    hub.stop()


@pytest.fixture
def after_copy(monkeypatch):
    """It took from 1 s to 3 s, and no stacks have come."""
    monkeypatch.setitem(POLICIES, "long_copy", None)  # so that it is taken out afterwards
    runpy.run_path(JOBS / "long_copies.py")
    driver = Driver()
    copy = kernel("Memcpy HtoD", SECOND, 3 * SECOND, kind=Kind.GPU_MEMCPY)
    driver.ship(3 * SECOND, copy, stacks=StackProgress(0))
    assert not driver.total.incidents
    assert driver.analyser.detectors.stack_needs.until_ns == 3 * SECOND
    return driver


@pytest.mark.parametrize(("sampled_ns", "function"), [(SECOND, "upload"), (SECOND // 4, None)])
def test_a_candidate_is_told_once_its_stacks_have_come_with_a_line_that_explains_enough(
    after_copy, sampled_ns, function
):
    sample = Sample(THREAD_LANES + 1, SECOND, SECOND + sampled_ns, "/app/train.py(7): upload", 20)
    after_copy.ship(4 * SECOND, stack_rows(1, [sample]), stacks=StackProgress(3 * SECOND - 1))
    assert not after_copy.total.incidents
    for second in (5, 6):
        after_copy.ship(second * SECOND, stacks=StackProgress(3 * SECOND))
    (told,) = after_copy.total.incidents
    assert told.details.get("line", {}).get("function") == function
    assert told.details.get("line_ns") == (sampled_ns if function else None)
    assert after_copy.analyser.detectors.stack_needs.until_ns == 0


@pytest.mark.parametrize(
    ("second", "final", "told"), [(32, False, 0), (33, False, 1), (4, True, 1)]
)
def test_stacks_that_never_come_delay_it_only_until_the_deadline_or_the_end(
    after_copy, second, final, told
):
    after_copy.ship(second * SECOND, stacks=StackProgress(0), final=final)
    assert [incident.details for incident in after_copy.total.incidents] == [{"tid": 1}] * told


def test_the_policy_names_only_what_exists():
    first_field = {name for name, policy in POLICIES.items() if policy.is_in_first_field}
    assert first_field == set(get_args(get_args(PackedIncident)[0]))
    ended = {policy.ends for policy in POLICIES.values() if policy.ends}
    assert ended == {name for name, policy in POLICIES.items() if policy.is_lasting}
    assert all(hasattr(Config, policy.option) for policy in POLICIES.values() if policy.option)
    assert not policy_of("epoch_ended").ends
