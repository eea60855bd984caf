"""Many processes on one host: real launchers, and an agent that jobs join."""

import contextlib
import gzip
import os
import random
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys

import pytest
from kinestream.stream.config.ranks import job_in, rank_in

from tests.browsing import Tab
from tests.support import JOBS, ROOT, Traces, eventually, free_port, require, shared
from tests.traces import Trace

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": JOBS}
ANNOTATE = """
import kinestream, sys
for line in sys.stdin:
    for _ in range(int(line)):
        with kinestream.span(sys.argv[1]):
            pass
    print("done", flush=True)
sys.exit(int(sys.argv[2]))
"""


def torchrun(ranks):
    meeting = "--master-addr", "127.0.0.1", "--master-port", free_port()
    launcher = sys.executable, "-m", "torch.distributed.run"
    return *launcher, *meeting, "--nproc-per-node", ranks, JOBS / "ddp.py"


def test_the_slowed_rank_of_a_real_job_is_named_everywhere(kinestream, report_on, hta, page):
    job = kinestream("run", "--linger", 100, "--", *torchrun(4), SLOW=2, WORKER=1, **LOOPBACK)
    job.says("serving for")
    assert job.says(r"wait for rank (\d)")[1] == "2"
    (straggler,) = job.samples("straggler_wait_ratio")
    assert straggler.labels["rank"] == "2" and straggler.labels["matching"] == "inferred"
    waits = {one.labels["rank"]: one.value for one in job.samples("collective_wait_seconds_total")}
    assert sorted(waits) == list("0123") and min(waits, key=waits.get) == "2"
    tab = Tab(page, job.url)
    tab.shows("#ranks .alarm", "rank 2")
    tab.press("0")
    tab.shows("#findings", "the others wait for rank 2")
    listed = tab.read("model.processes.map((one) => [one.rank, one.helper])")
    assert listed[:5] == [[0, False], [1, False], [1, True], [2, False], [3, False]]
    page.close()

    (window,) = job.stop().folder.glob("*Z")
    assert sorted(hta(window).t.traces) == [0, 1, 2, 3]
    (found,) = (report := report_on(job.folder))["jobs"]
    assert ("straggler", 2) in [(one["rule"], one["rank"]) for one in report["findings"]]
    (straggler,) = found["stragglers"]
    assert (straggler["rank"], straggler["instead"]) == (2, "annotation augment")
    assert straggler["line"] == "`<module>` (ddp.py:26)" and straggler["line"] in job.stderr
    assert found["matched"] == found["inferred"] >= 40


def test_ranks_started_one_by_one_share_their_options_and_are_matched(
    kinestream, report_on, tmp_path, hta
):
    (tmp_path / "all.conf").write_text(f"LISTEN=127.0.0.1:{free_port()}\nTRACE_DIR=all\n")
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 4} | LOOPBACK
    command = "run", "--config", "all.conf", "--", sys.executable, JOBS / "ddp.py"
    ranks = [kinestream(*command, RANK=rank, KINESTREAM_LISTEN="", **meeting) for rank in range(4)]
    assert len({one.url for one in ranks}) == 4
    for rank in ranks:
        rank.succeeds()
    (window,) = (tmp_path / "all").glob("*Z")
    assert sorted(hta(window).t.traces) == [0, 1, 2, 3]
    assert len({trace["baseTimeNanoseconds"] for trace in Traces(window).files}) == 1
    (found,) = report_on("all")["jobs"]
    assert found["matched"] >= 40 and found["ranks"] == 4


@pytest.mark.parametrize("slowed", [[], [2]])
def test_of_ranks_that_take_turns_to_be_last_only_a_slowed_one_is_named(
    cli, report_on, tmp_path, slowed
):
    ranks, noise, now_us = [Trace(100 + rank) for rank in range(4)], random.Random(0), 1000
    for step in range(40):
        work_us = [noise.randint(40_000, 44_000) + 60_000 * (rank in slowed) for rank in range(4)]
        step_us = max(work_us) + 2000
        for trace, own_us in zip(ranks, work_us, strict=True):
            trace.add("user_annotation", f"ProfilerStep#{step}", now_us, step_us)
            trace.add("user_annotation", "augment", now_us, own_us)
            trace.add("user_annotation", "gloo:all_reduce", now_us + own_us, step_us - own_us)
        now_us += step_us
    paths = [
        trace.write(tmp_path / f"{rank}.json", distributedInfo={"rank": rank, "world_size": 4})
        for rank, trace in enumerate(ranks)
    ]
    replay = cli("replay", *paths, "--speed", "max", "--observer", "jsonl").succeeds()
    assert [incident["rank"] for incident in replay.incidents("straggler")] == slowed
    (found,) = (report := report_on(replay.folder))["jobs"]
    assert (found["matched"], found["ranks"]) == (40, 4)
    assert [straggler["rank"] for straggler in found["stragglers"]] == slowed
    assert [each["rank"] for each in report["findings"] if each["rule"] == "straggler"] == slowed


def test_a_hang_names_the_rank_that_never_entered_and_its_line(kinestream):
    job = kinestream("run", "--hang-seconds", 4, "--", *torchrun(3), STUCK=1, WORKER=1, **LOOPBACK)
    verdict = (
        "ranks 0 and 2 are in all_reduce #6; rank 1 never came, and is at `wait_for_weights` "
        "(ddp.py:16)"
    )
    job.says(rf"rank 0, pid \d+: hung for [^:]*: {re.escape(verdict)}")
    (stuck,) = job.samples("stuck_rank")
    assert (stuck.labels["rank"], stuck.labels["line"]) == ("1", "wait_for_weights (ddp.py:16)")
    now = kinestream("stacks", job.url).succeeds().stdout
    job.tell()
    assert "wait for rank" not in job.succeeds().stderr
    later = kinestream("report", job.folder).succeeds().stdout
    groups = r"rank 1 \(.*\): the others wait for it\n  MainThread, at wait_for_weights "
    groups += r"(?s:.*)2 ranks: 0, 2"
    assert re.match(groups, now) and re.search(groups, later) and verdict in " ".join(later.split())


def test_eight_real_ranks_replay_with_matched_collectives(kinestream, hta):
    agent = kinestream("replay", shared("traces/dlrm_8_ranks"), "--speed", "max", "--linger", 100)
    agent.says("serving for")
    assert len(agent.samples("collective_wait_seconds_total")) == 8
    traces = agent.traces()
    by_rank = [
        sorted((e["start_ns"], e["end_ns"]) for e in trace["traceEvents"] if _is_nccl(e))
        for trace in traces.files
    ]
    assert agent.metric("matched_collectives_total") == len(by_rank[0]) == 8
    waited_ns = sum(
        end - start - min(end - start for start, end in calls)
        for calls in zip(*by_rank, strict=True)
        for start, end in calls
    )
    assert agent.metric("collective_wait_seconds_total") == pytest.approx(waited_ns / 1e9)
    (window,) = agent.stop().folder.glob("*Z")
    assert sorted(hta(window).t.traces) == list(range(8))


def _spans_in(part):
    with contextlib.suppress(OSError, EOFError):  # it is being written
        return gzip.decompress(part.read_bytes()).count(b'"user_annotation"')
    return 0


def _is_nccl(event):
    return event.get("cat") == "kernel" and event["name"].startswith("nccl")


@pytest.mark.parametrize(
    ("variables", "rank", "job"),
    [
        ("SLURM_PROCID=3 SLURM_NTASKS=8 SLURM_JOB_ID=77", (3, 8), "slurm-77"),
        ("RANK=9 WORLD_SIZE=16 SLURM_PROCID=1 SLURM_JOB_ID=7 MASTER_PORT=5", (9, 16), "slurm-7-5"),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=n", (1, 2), "n"),
        ("PMI_RANK=1 TORCHELASTIC_RUN_ID=none MASTER_ADDR=a MASTER_PORT=1", (1, None), "a-1"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=1", (0, 2), "here-1"),
        ("RANK=x PMI_RANK=2 PMI_SIZE=4 KINESTREAM_JOB=mine SLURM_JOB_ID=7", (2, 4), "mine"),
    ],
)
def test_rank_and_job_come_from_each_launcher(variables, rank, job):
    given = dict(one.split("=") for one in variables.split())
    assert (rank_in(given)[1:], job_in(given, "here")) == (rank, job)


def test_jobs_join_and_leave_an_agent_and_outlive_its_restart(kinestream):
    def join(name, status):
        command = sys.executable, "-c", ANNOTATE, name, status
        job = kinestream("run", "--attach", "a.sock", "--job", name, "--", *command)
        job.tell("100"), job.line()
        return job

    agent = kinestream("serve", "--socket", "a.sock")
    agent.says("jobs join with")
    assert "another agent does" in kinestream("serve", "--socket", "a.sock").finish().stderr
    short, long = join("../short", 3), join("long", 0)
    eventually(lambda: agent.metric("activities_total", kind="user_annotation") == 200)
    assert short.finish().status == 3
    eventually(lambda: agent.metric("processes") == 1)
    eventually(lambda: sum(map(_spans_in, agent.folder.glob("job-long/**/*.part"))) == 100)
    agent.process.kill()
    agent.finish()

    again = kinestream("serve", "--socket", "a.sock")
    eventually(lambda: again.metric("processes") == 1)
    long.tell("7"), long.line(), long.succeeds()
    again.stop().succeeds()
    folders = sorted(path.name for path in again.folder.iterdir())
    assert folders == ["job-_short", "job-default", "job-long", "store"]
    assert Traces(again.folder / "job-default").dropped() == {"died": 0}  # the first agent's gap
    assert Traces(again.folder / "job-_short").names("user_annotation") == ["../short"] * 100
    assert Traces(again.folder / "job-long").names("user_annotation") == ["long"] * 107
    refused = kinestream("run", "--attach", "a.sock", "--", "true").finish()
    assert refused.status == 1 and "kinestream serve" in refused.stderr


def test_attach_leaves_the_jobs_signals_alone_and_serve_any_other_file(kinestream, tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert "not a socket" in kinestream("serve", "--socket", "notes").finish().stderr
    assert (tmp_path / "notes").read_text() == "mine"
    with socket.create_server(str(tmp_path / "s"), family=socket.AF_UNIX):
        job = kinestream("run", "--attach", "s", "--", "sh", "-c", "kill -PIPE $$")
        assert job.finish().status == -signal.SIGPIPE


def test_the_systemd_units_command_serves(start, tmp_path):
    unit = (ROOT / "deploy" / "kinestream.service").read_text()
    command = next(line for line in unit.splitlines() if line.startswith("ExecStart="))[10:]
    for name in ("RUNTIME_DIRECTORY", "STATE_DIRECTORY"):
        command = command.replace(f"${{{name}}}", str(tmp_path))
    agent = start(*shlex.split(command), PATH=f"{os.path.dirname(sys.executable)}:{os.defpath}")
    assert agent.get("healthz") and (tmp_path / "agent.sock").is_socket()
    agent.stop().succeeds()
    analyze = require(shutil.which("systemd-analyze"), "systemd")
    subprocess.run([analyze, "verify", ROOT / "deploy" / "kinestream.service"], check=True)


@pytest.mark.parametrize("launcher", ["spawn", "lightning"])
def test_launchers_that_set_no_rank_have_their_straggler_named(kinestream, report_on, launcher):
    command = sys.executable, JOBS / "launchers.py", launcher, free_port()
    job = kinestream("run", "--observer=jsonl", "--", *command, MASTER_ADDR="127.0.0.1", **LOOPBACK)
    assert job.succeeds().incidents("straggler")[0]["rank"] == 1 and "both claim" not in job.stderr
    (window,) = job.folder.glob("*Z")
    assert sorted(re.search(r"rank\d", one.name)[0] for one in window.glob("*.gz")) == [
        "rank0",
        "rank1",
    ]
    for source in (job.folder, window):
        report = report_on(source)
        assert [one["rank"] for one in report["processes"] if not one["helper"]] == [0, 1]
        assert [one["rank"] for one in report["jobs"][0]["stragglers"]] == [1]
        assert len(report["runs"]) == 1


def test_two_processes_that_claim_one_rank_get_a_warning_and_jobs_are_named(kinestream, tmp_path):
    agent = kinestream("serve", "--socket", "agent.sock")
    assert agent.url
    for name in ("first", "second", "first"):
        command = "run", "--attach", "agent.sock", "--job", name, "--", sys.executable, "-c"
        job = kinestream(*command, ANNOTATE, "work", 0, RANK=1, WORLD_SIZE=2)
        job.tell("1")
        job.line()
    agent.says(r"pids \d+ and \d+ both claim rank 1 of job first")
    eventually(lambda: len(agent.samples("process_info")) == 3)
    assert agent.metric("process_info", group="first", job_name="first", rank="1") == 2
    # A process has connected up to two seconds before it has answers.
    eventually(lambda: "second: rank 1, pid" in kinestream("top", agent.url).succeeds().stdout)
    assert agent.stderr.count("both claim") == 1
