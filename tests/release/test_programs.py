"""Programs that were written against the release's manual still run. Never edit them to pass."""

import json
import sys
from pathlib import Path

from tests.support import Traces

PROGRAMS = Path(__file__).with_name("programs")
JOB = sys.executable, PROGRAMS / "job.py"
LOAD = {"shard": 3, "path": "a", "ratio": 0.5, "hot": True, "dims": [2, 3]}


def test_job_profiles_itself(start, tmp_path):
    assert start(*JOB).succeeds().stdout == "True mine True\n"
    traces = Traces(tmp_path / "profiled")
    assert traces.names("user_annotation") == ["ProfilerStep#0", "load", "evaluate"]
    assert traces.of("user_annotation", name="load")[0]["args"].items() >= LOAD.items()
    assert traces.of("instant", name="cache miss")[0]["args"]["detail"] == {"tier": 2}
    counters = [one["args"] for one in traces.of("counter")]
    assert counters == [{"value": 0.25}, {"waiting": 3, "running": 1}]


def test_plugins_and_a_subscriber_get_what_they_were_promised(kinestream, start):
    plugins = [f"--{sort}=plugins:{sort}" for sort in ("sink", "source", "observer")]
    options = *plugins, "--trace-id", "theirs", "--roll-mb", 7
    job = kinestream(
        "run", *options, "--", "sh", "-c", 'cat; "$@"', "sh", *JOB, PYTHONPATH=PROGRAMS
    )
    job.says("the source has sent all")
    subscriber = start(sys.executable, PROGRAMS / "subscriber.py", job.url)
    assert subscriber.line() == "theirs"
    assert job.succeeds().stdout == "False mine True\n"
    assert "warning: rolled at 7 MB" in job.stderr

    shown = [json.loads(line) for line in job.stderr.splitlines() if line.startswith("{")]
    names = [["deploy", None, 7], ["op", None, None], ["work", "op", None]]
    assert {"names": names, "total_ns": 80, "ended": [7]} in shown
    events = {one["type"]: one["data"] for one in shown if one.get("trace_id") == "theirs"}
    for event_type, keys in {
        "registered": {"primary"},
        "trace_ids": {"trace_id", "group_trace_id"},
        "stage": {"name"},
        "message": {"level", "text"},
        "destination": {"kind", "target"},
        "metadata": {"pid", "values"},
        "event_counts": {"activities", "dropped"},
        "unregistered": {"missed_events"},
    }.items():
        assert events[event_type].keys() >= keys
    assert events["trace_ids"]["group_trace_id"] == "our group"

    seen = {one["name"]: one for one in map(json.loads, subscriber.succeeds().stdout.splitlines())}
    assert seen["load"]["metadata"] == LOAD and seen["work"]["process"]["helper"]
    assert (seen["work"]["kind"], seen["work"]["duration_ns"]) == ("kernel", 30)
