"""Observers, and sinks and sources from outside."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support import JOBS, ROOT, eventually, trace_paths

PLUGINS = """
import sys, threading, kinestream, trio

async def raises(batches, session):
    async for batch in batches:
        raise RuntimeError("oops")

async def exits(batches, session):
    sys.exit(1)

async def blocks(batches, session):
    threading.Event().wait()

def angry(event, session):
    raise RuntimeError("no")

def asleep(event, session):
    threading.Event().wait()

async def extra(send, session):
    one = kinestream.Activity(kinestream.Kind.OTHER, "mine", 10**18, 10**18 + 5, metadata={"n": 1})
    await send.send(kinestream.Shipment.of(kinestream.Process(7), [one], final=True))
    await send.send("not a shipment")

def not_async(batches, session):
    pass
"""
WORK = """
    for _ in range(400):
        with sim.op("op"):
            sim.graph_launch("node", 1000)
        sim.flush()
"""


@pytest.fixture(autouse=True)
def plugins(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGINS)
    yield
    sys.modules.pop("mine", None)


def test_installed_example_package_adds_a_sink_and_an_observer(simulate, tmp_path):
    source = shutil.copytree(ROOT / "examples" / "plugin", tmp_path / "source")
    install = ["install", "--quiet", "--no-build-isolation", "--target", tmp_path / "site", source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    script = """
        for name, ns in (("short", 5), ("long", 5000), ("middle", 50)):
            with sim.op(f"{name} op"):
                sim.launch(name, ns=ns)
    """
    options = "--sink", "longest", "--observer", "stages", "--trace-id", "run-1"
    job = simulate(script, *options, PYTHONPATH=f"{JOBS}:{tmp_path / 'site'}").succeeds()
    assert "longest kernel: long, from long op" in job.stderr
    stages = [line.split()[-1] for line in job.stderr.splitlines() if line.startswith("run-1 is")]
    assert stages == ["starting", "collecting", "draining", "finished"]


def test_plugins_that_raise_or_hang_cost_the_other_sinks_nothing(simulate):
    sinks = [word for name in ("raises", "exits", "blocks") for word in ("--sink", f"mine:{name}")]
    observers = "--observer", "mine:angry", "--observer", "mine:asleep", "--observer", "jsonl"
    job = simulate(WORK, *sinks, *observers).succeeds()
    for said in (
        "mine:raises failed",
        "mine:exits failed",
        "mine:blocks hangs",
        "mine:angry failed",
        "mine:asleep hangs",
    ):
        assert job.stderr.count(said) == 1
    assert "did not finish in time" not in job.stderr
    assert sum(trace["kinestream_counts"]["activities"] for trace in job.traces().files) == 400_800
    dropped = job.counts()["dropped"]
    assert {why.split()[0] for why in dropped} == {
        f"sink:mine:{name}" for name in ("raises", "exits", "blocks")
    }
    assert sum(count for why, count in dropped.items() if "blocks" in why) == 400_800


def test_plugin_source_streams_beside_the_job_and_its_failure_is_its_own(run):
    job = run("import nvtx; input(); nvtx.mark('m')", "--source", "mine:extra")
    job.says("source mine:extra failed: TypeError: a source sends Shipment objects")
    eventually(lambda: trace_paths(job.folder))  # its process has ended, so its file is finished
    job.tell()
    traces = job.succeeds().traces()
    assert [(event["name"], event["pid"], event["args"]) for event in traces.of("other")] == [
        ("mine", 7, {"n": 1})
    ]
    assert traces.names("instant") == ["m"]


@pytest.mark.parametrize(
    ("option", "name", "cause"),
    [
        ("--sink", "unheard-of", "there is no sink named 'unheard-of'"),
        ("--sink", "mine:missing", "cannot load the sink mine:missing"),
        ("--sink", "mine:not_async", "must have the form `async def sink(batches, session)`"),
        ("--observer", "jsnol", "(installed: jsonl, trace)"),
    ],
)
def test_bad_plugin_is_refused(cli, option, name, cause):
    demo = cli("demo", "--simulated", "--seconds", 0.01, option, name)
    assert (demo.status, demo.stdout, demo.stderr.count("\n")) == (
        2,
        "",
        1,
    ) and cause in demo.stderr


def test_bad_plugin_is_refused_before_the_job_starts(run):
    job = run("print('ran')", "--sink", "mine:missing").finish()
    assert (job.status, job.stdout, job.stderr.count("\n")) == (2, "", 1)
    assert "mine:missing" in job.stderr


def test_additional_observers_get_everything_beside_the_console(cli, tmp_path):
    kernel = {"ph": "X", "cat": "kernel", "name": "k", "pid": 0, "tid": 7, "ts": 1, "dur": 1}
    trace = {"deviceProperties": [{"id": 0}], "cupti_version": 26, "traceEvents": [kernel, 7]}
    (tmp_path / "t.json").write_text(json.dumps(trace))
    replay = cli("replay", "t.json", "--observer", "jsonl", "--observer", "trace").succeeds()
    events = replay.events()
    data = {event["type"]: event["data"] for event in events}
    assert (events[0]["type"], events[-1]["type"]) == ("registered", "unregistered")
    assert (
        data["devices"]["devices"] == [{"id": 0}]
        and data["metadata"]["values"]["cupti_version"] == 26
    )
    assert data["event_counts"]["activities"]["kernel"] == 1
    assert data["destination"]["target"] == str(replay.traces().paths[0].relative_to(tmp_path))
    warning = "warning: t.json: left out 1 × malformed event"
    assert warning in replay.stderr and warning in replay.traces().names("kinestream")
    assert sum(event["type"] == "message" for event in events) == replay.stderr.count("\n")


def test_observers_are_unregistered_on_failure_too(cli, tmp_path):
    (tmp_path / "bad.json").write_text("{}")
    replay = cli("replay", "bad.json", "--observer", "jsonl")
    *_, failed, last = replay.events()
    assert (replay.status, failed["data"]["name"], last["type"]) == (1, "failed", "unregistered")
    assert "traceEvents" in failed["data"]["reason"]
