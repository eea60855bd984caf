"""Changing a running job, and captures."""

import json
import os
import signal
import socket
import sys
import time

import msgpack
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support import JOBS, Traces, eventually

# Works until its input ends, and says how many ids have been pushed at each line.
LOOP = """
    import select, sys, kinestream
    print("ready", flush=True)
    while True:
        with sim.op("op"):
            sim.launch("kernel")
        negate()
        kinestream.step()
        if select.select([sys.stdin], [], [], 0.01)[0]:
            if not sys.stdin.readline():
                break
            print(sim.knob("pushes"), sim.knob("pushes") - sim.knob("pops"), flush=True)
"""
WITH_TORCH = """
    import torch
    negate = torch.ones(2, 3).neg
"""
WITHOUT_TORCH = """
    negate = lambda: sim.end(sim.begin("aten::neg"))
"""
EXTERNAL_CORRELATION = 1 << 39


@pytest.fixture
def looping(simulate):
    def start(*options, prelude=WITHOUT_TORCH):
        job = simulate(prelude + LOOP, *options)
        assert job.line() == "ready"
        return job

    return start


def hold(job, token=None, **fields):
    """Send a command over TCP. Returns the open connection and the answer."""
    connection = connect(f"ws{job.url[4:]}control" + f"?token={token}" * bool(token), proxy=None)
    opened = connection.__enter__()
    opened.send(msgpack.packb(fields))
    return opened, msgpack.unpackb(opened.recv())


def test_config_changes_the_job_for_some_steps_and_the_standing_settings_return(
    looping, kinestream, tmp_path
):
    job = looping("--group-trace-id", "the job", prelude=WITH_TORCH)
    (tmp_path / "ask.conf").write_text(
        "ACTIVITIES_ITERATIONS=5\nPROFILE_REPORT_INPUT_SHAPES=true\nREQUEST_TRACE_ID=asked\n"
        "ACTIVITIES_DISABLE_EXTERNAL_CORRELATION=true\nPROFILE_WITH_STACK=true\n"
        "ACTIVITIES_MAX_GPU_BUFFER_SIZE_MB=64\nACTIVITIES_LOG_FILE=out/trace.json\n"
    )
    capture = kinestream("capture", job.url, "--config", "ask.conf").succeeds()
    assert "ask.conf:5: PROFILE_WITH_STACK is not supported" in capture.stderr
    (path,) = (tmp_path / "out").iterdir()
    trace = json.loads(path.read_text())
    assert (path.name, capture.stdout) == (
        f"trace_{trace['kinestream']['pid']}.json",
        f"out/{path.name}\n",
    )
    assert (trace["trace_id"], trace["group_trace_id"]) == ("asked", "the job")

    def named(prefix):
        return [event for event in trace["traceEvents"] if event["name"].startswith(prefix)]

    assert [len(named(name)) for name in ("ProfilerStep#", "kernel", "aten::neg", "ac2g")] == [
        5,
        5,
        5,
        10,
    ]
    assert all(op["args"]["Input Dims"] == [[2, 3]] for op in named("aten::neg"))
    assert not any("External id" in kernel["args"] for kernel in named("kernel"))

    viewer = job.viewer("")
    viewer.wait_for(lambda: any(kernel.op == "op" for kernel in viewer.activities("kernel")))
    viewer.wait_for(
        lambda: any(
            op.name == "aten::neg" and "Input Dims" not in op.metadata for op in viewer.activities()
        )
    )
    job.succeeds()


def test_capture_by_time_takes_its_window_and_only_the_asked_types(looping, cli, tmp_path):
    job = looping()
    eventually(lambda: job.metric("activities_total", kind="kernel"))
    start_ms = time.time_ns() // 10**6 + 3000
    (tmp_path / "ask.conf").write_text(
        f"ACTIVITY_TYPES=kernel,cuda_runtime,mtia_runtime\nPROFILE_START_TIME={start_ms}\n"
        "ACTIVITIES_DURATION_MSECS=400\n"
    )
    capture = cli("capture", job.url, "--config", "ask.conf", "-o", "out").succeeds()
    saved = Traces(tmp_path / "out")
    assert "does not collect mtia_runtime" in capture.stderr
    assert {event["cat"] for event in saved.events if event["ph"] == "X"} == {
        "kernel",
        "cuda_runtime",
    }
    launches = job.succeeds().traces().of("cuda_runtime")
    inside = [
        one for one in launches if one["end_ns"] > start_ms * 10**6 > one["start_ns"] - 400 * 10**6
    ]
    assert [one["args"]["correlation"] for one in inside] == [
        one["args"]["correlation"] for one in saved.of("kernel")
    ]
    assert inside and saved.files[0]["trace_id"] != job.traces().files[0]["trace_id"]


def test_start_iteration_is_waited_for_and_refused_once_past(simulate, kinestream, tmp_path):
    job = simulate("""
        import kinestream
        while sim.checkpoint():
            for _ in range(10):
                sim.launch("kernel")
                kinestream.step()
    """)
    job.line()
    (tmp_path / "ask.conf").write_text("PROFILE_START_ITERATION=4\nACTIVITIES_ITERATIONS=2\n")
    for expected in (0, 1):
        capture = kinestream("capture", job.url, "--config", "ask.conf", "-o", "out")
        capture.says("waiting for")
        job.tell()
        assert capture.finish().status == expected
    assert Traces(tmp_path / "out").names("user_annotation", "kernel") == [
        "ProfilerStep#4",
        "kernel",
        "ProfilerStep#5",
        "kernel",
    ]
    assert "PROFILE_START_ITERATION is 4, and the job is past step 10" in capture.stderr
    job.succeeds()


def test_agents_own_config_sets_it_up_and_schedules_a_capture(simulate, tmp_path):
    (tmp_path / "agent.conf").write_text(
        "trace-dir = from_file\nKINESTREAM_ROLL_SECONDS=3600\nREQUEST_TRACE_ID=file\n"
        "ACTIVITY_TYPES=kernel,user_annotation\nPROFILE_START_ITERATION=2\n"
        "ACTIVITIES_ITERATIONS=3\nACTIVITIES_WARMUP_PERIOD_SECS=0\n"
    )
    script = "import kinestream\nfor _ in range(9): sim.launch('kernel'); kinestream.step()"
    simulate(script, "--config", "agent.conf", KINESTREAM_TRACE_ID="variable").succeeds()
    rolled, saved = Traces(tmp_path / "from_file"), Traces(tmp_path / "from_file" / "captures")
    assert (rolled.files[0]["trace_id"], len(rolled.of("kernel")), rolled.of("cuda_runtime")) == (
        "variable",
        9,
        [],
    )
    assert (saved.names("user_annotation"), len(saved.of("kernel"))) == (
        [f"ProfilerStep#{n}" for n in (2, 3, 4)],
        3,
    )


def test_overlapping_request_is_refused_and_a_vanished_client_leaves_nothing_changed(
    looping, kinestream, tmp_path
):
    job = looping("--token", "secret")
    held, answer = hold(job, "secret", type="request", trace_id="first", external_correlation=False)
    assert (answer["type"], answer["unanswered"]) == ("applied", 0)
    job.tell()
    before = job.line()
    (tmp_path / "ask.conf").write_text("PROFILE_REPORT_INPUT_SHAPES=1")
    second = kinestream(
        "capture", job.url, "--token", "secret", "--config", "ask.conf", "-o", "out"
    )
    assert second.finish().status == 1 and "capture first is in progress" in second.stderr
    job.tell()
    assert job.line() == before  # not one push since
    held.socket.shutdown(socket.SHUT_RDWR)
    eventually(lambda: job.tell() or job.line() != before)
    job.succeeds()


def test_changing_the_job_needs_the_owners_socket_or_the_token(looping, kinestream):
    job = looping()
    with pytest.raises(InvalidStatus, match="403"):
        hold(job, type="pause")
    kinestream("pause", job.url).succeeds()
    assert job.viewer("").messages[0]["paused"]
    job.succeeds()

    job = looping("--token", "secret")
    with pytest.raises(InvalidStatus, match="401"):
        hold(job, "wrong", type="pause")
    for fields, reason in (
        ({"type": "request", "log_file": "/x"}, "log_file"),
        ({"type": 1}, "$.type"),
    ):
        connection, answer = hold(job, "secret", **fields)
        connection.close()
        assert reason in answer["reason"]
    assert "refused: give the token" in kinestream("tail", job.url).finish().stderr
    job.succeeds()


def test_paused_job_can_be_captured_and_is_paused_again_after(looping, kinestream, tmp_path):
    job = looping()
    kinestream("pause", job.url).succeeds()
    kinestream("capture", job.url, "--next", 0.2, "-o", "out").succeeds()
    assert set(Traces(tmp_path / "out").links()[1:-1]) == {("kernel", "op")}
    assert job.viewer("").messages[0]["paused"]
    job.succeeds()


@pytest.mark.parametrize("how", ["flag", "config", "api"])
def test_external_correlation_off_pushes_nothing_and_keeps_launch_flows(
    simulate, start, build_standin, tmp_path, how
):
    script = (
        "with sim.op('op'): sim.launch('kernel')\nprint(sim.knob('pushes'), sim.knob('enabled'))"
    )
    (tmp_path / "off.conf").write_text("ACTIVITIES_DISABLE_EXTERNAL_CORRELATION=true")
    if how == "api":
        inside = f"import sim; sim.init(); exec({script!r}); sim.wait()"
        script = (
            f"import kinestream\nwith kinestream.profile(no_external_correlation=True): {inside}"
        )
        job = start(
            sys.executable, "-c", script, KINESTREAM_LIBCUPTI=build_standin(), PYTHONPATH=JOBS
        )
    else:
        job = simulate(
            script, *(["--no-external-correlation"] if how == "flag" else ["--config", "off.conf"])
        )
    pushes, enabled = map(int, job.succeeds().stdout.split())
    assert pushes == enabled & EXTERNAL_CORRELATION == 0 < enabled
    assert job.traces().links() == [("kernel", None)] and len(job.traces().of("ac2g")) == 2


def test_switching_links_while_ops_are_open_keeps_stacks_balanced_and_links_right(simulate):
    script = """
        with sim.op("outer"):
            sim.launch("linked")
            sim.checkpoint()
            with sim.op("begun while off"):
                sim.launch("while off")
                sim.checkpoint()
                sim.launch("not the outer op's")
                with sim.op("begun after"):
                    sim.launch("linked again")
        print(sim.knob("pushes"), sim.knob("pops"), sim.knob("misuses"))
    """
    job = simulate(script, "--token", "t")
    job.line()
    held, _ = hold(job, "t", type="request", external_correlation=False)
    job.tell()
    job.line()
    held.close()
    eventually(
        lambda: (
            (asked := hold(job, "t", type="request"))
            and (asked[0].close() or asked[1]["type"] == "applied")
        )
    )
    assert job.succeeds().stdout == "2 2 0\n"
    assert job.traces().links() == [
        ("linked", "outer"),
        ("while off", None),
        ("not the outer op's", None),
        ("linked again", "begun after"),
    ]


def test_twenty_pauses_around_fifty_kernels_each(simulate):
    script = """
        def resident_kb():
            with open("/proc/self/status") as status:
                return next(line.split()[1] for line in status if "VmRSS" in line)

        while name := sim.checkpoint(resident_kb()).strip():
            for _ in range(50):
                with sim.op("op"):
                    sim.launch(name, ns=777)
    """
    job, resident_kb = simulate(script, "--token", "t"), []
    job.line()
    for number in range(20):
        for verb, name in (("resume", f"round {number}"), ("pause", "while paused")):
            hold(job, "t", type=verb)[0].close()
            job.tell(name)
            resident_kb.append(int(job.line()))
    traces = job.succeeds().traces()
    assert traces.links() == [(f"round {number}", "op") for number in range(20) for _ in range(50)]
    assert {kernel["end_ns"] - kernel["start_ns"] for kernel in traces.of("kernel")} == {777}
    assert len(traces.of("cuda_runtime")) == len(traces.of("cpu_op")) == 1000
    assert resident_kb[-1] - resident_kb[4] < 1024  # one leaked buffer a round would be 4,500


def test_stream_filters_by_kind_process_and_name(looping):
    job = looping()
    everything = job.viewer("")
    pid = everything.wait_for(everything.activities)[0].pid
    chosen, nobody = job.viewer(f"kind=kernel,cpu_op&pid={pid}&name=*e[lg]"), job.viewer("pid=1")
    chosen.wait_for(lambda: len(chosen.activities()) > 10)
    with pytest.raises(InvalidStatus, match="400"):
        job.viewer("kind=kernal")
    job.succeeds()
    assert {one.name for one in chosen.until_end().activities()} == {"kernel", "aten::neg"}
    assert nobody.until_end().batches == []


def test_slow_client_is_told_exactly_what_it_missed_and_delays_no_one(simulate):
    script = """
        sim.checkpoint()
        for _ in range(600):
            sim.graph_launch("node", 1000)
            sim.flush()
        sim.checkpoint()
    """
    job = simulate(script, "--no-trace")
    job.line()
    with connect(f"ws{job.url[4:]}ws", proxy=None, max_queue=1) as slow:
        job.tell()
        job.line()
        eventually(lambda: job.metric("activities_total") == 600_600)
        job.process.stdin.close()
        messages = [msgpack.unpackb(data) for data in slow]
    counts = {
        sort: sum(one["count"] for one in messages if one["type"] == sort)
        for sort in ("activities", "gap")
    }
    assert counts["gap"] > 0 and sum(counts.values()) == 600_600
    job.succeeds()


def test_interrupted_capture_saves_what_it_has_with_the_open_spans(simulate, kinestream, tmp_path):
    job = simulate("with sim.annotation('open'):\n    while sim.checkpoint(): sim.launch('kernel')")
    job.line()
    capture, viewer = kinestream("capture", job.url, "--next", 600, "-o", "out"), job.viewer("")
    capture.says("capturing")
    job.tell()
    viewer.wait_for(lambda: viewer.activities("kernel"))
    eventually(lambda: list(tmp_path.glob("out/*/*.part")))
    assert capture.stop().status == 0
    assert Traces(tmp_path / "out").names("user_annotation", "kernel") == ["open", "kernel"]
    job.succeeds()


def test_pause_survives_a_restart_and_no_step_spans_either(simulate, cli):
    script = """
        while sim.checkpoint():
            for _ in range(2):
                with sim.annotation("Optimizer.step#SGD.step"):
                    pass
            sim.flush()
    """
    job = simulate(script, "--no-trace")

    def steps_after_two_more():
        viewer = job.viewer("")
        viewer.wait_for(lambda: len(viewer.batches) > 2)
        job.tell()
        job.line()
        viewer.wait_for(lambda: len(viewer.activities("user_annotation")) >= 2)
        return [one.name for one in viewer.activities() if one.name.startswith("ProfilerStep")]

    job.line()
    assert steps_after_two_more() == ["ProfilerStep#0", "ProfilerStep#1"]
    for verb in ("pause", "resume"):
        cli(verb, job.url).succeeds()
    assert steps_after_two_more() == ["ProfilerStep#3"]
    cli("pause", job.url).succeeds()
    os.kill(job.agent_pid, signal.SIGKILL)
    job.says("starting another")
    assert job.viewer("").messages[0]["paused"]
    cli("resume", job.url).succeeds()
    assert steps_after_two_more() == ["ProfilerStep#1"]
    job.succeeds()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("PROFILE_START_TIME=1700000000000", "s ago"),
        ("ACTIVITIES_LOG_FILE=job.py/t.json", "cannot write traces in job.py"),
        ("ACTIVITIES_LOG_FILE=folder/", "is not the path of a local file"),
    ],
)
def test_capture_that_cannot_be_scheduled_is_refused_before_the_job_starts(
    cli, tmp_path, line, cause
):
    (tmp_path / "a.conf").write_text(f"ACTIVITIES_DURATION_SECS=1\n{line}")
    (tmp_path / "job.py").touch()
    job = cli("run", "--config", "a.conf", "--", "true")
    assert job.status and job.stdout == "" and cause in job.stderr


def test_warm_up_delays_the_window_and_the_buffer_size_bounds_the_backlog(simulate, tmp_path):
    (tmp_path / "a.conf").write_text(
        "ACTIVITIES_WARMUP_PERIOD_SECS=100\nACTIVITIES_MAX_GPU_BUFFER_SIZE_MB=1\n"
        "REQUEST_GROUP_TRACE_ID=g"
    )
    script = """
        sim.checkpoint()
        sim.set_knobs(hold=1)
        sim.graph_launch("node", 300_000)  # the default backlog would hold these
        sim.wait()
        sim.set_knobs(hold=0)
        sim.flush()
        sim.checkpoint()
    """
    job = simulate(script, "--config", "a.conf", "--token", "t")
    job.line()
    hold(job, "t", type="resume")[0].close()
    os.kill(job.agent_pid, signal.SIGSTOP)
    job.tell(), job.line()
    os.kill(job.agent_pid, signal.SIGCONT)
    hold(job, "t", type="resume")[0].close()  # answered once the backlog has been sent
    traces = job.succeeds().traces()
    dropped = traces.dropped()
    assert dropped["backlog_full"] > 0
    assert sum(dropped.values()) + len(traces.of("kernel", "cuda_runtime")) == 300_001
    assert traces.files[0]["group_trace_id"] == "g"
    assert "the configured capture holds nothing" in job.stderr
