"""`kinestream run` on real programs."""

import json
import os
import signal
import socket
import struct
import subprocess
import sys
from collections import Counter

import pytest
from kinestream.sources.collector import frames

from tests.support import JOBS, eventually

NO_DRIVER = not os.path.exists("/dev/nvidiactl")


def test_unmodified_training_loop_is_unchanged_and_reaches_every_sink(kinestream, page):
    train = [sys.executable, JOBS / "train.py"]
    alone = subprocess.run(train, input="\n\n", capture_output=True, text=True)

    job = kinestream("run", "--", *train)
    page.goto(job.url)
    job.tell()
    first_line = job.line()
    page.locator("#top", has_text="aten::").wait_for()
    assert page.locator("#state").inner_text() == "live"
    eventually(lambda: job.metric("activities_total", kind="cpu_op") > 500)
    job.tell()
    job.finish()

    assert (f"{first_line}\n{job.stdout}", job.status) == (alone.stdout, 3)
    own_lines = [line for line in job.stderr.splitlines() if not line.startswith("kinestream: ")]
    assert own_lines == alone.stderr.splitlines()
    assert job.stderr.count("no NVIDIA driver") == NO_DRIVER
    assert job.traces().names("user_annotation").count("Optimizer.step#AdamW.step") == 2
    page.locator("#state", has_text="ended").wait_for()


def test_ops_of_a_step_equal_those_of_torch_profiler(run, tmp_path):
    job = run("""
        import torch, train
        train.train_step()
        with torch.profiler.record_function("measured"):
            train.train_step()
    """).succeeds()
    peer = """if True:
        import sys, torch, train
        train.train_step()
        with torch.profiler.profile() as profiler:
            train.train_step()
        profiler.export_chrome_trace(sys.argv[1])
    """
    subprocess.run([sys.executable, "-c", peer, tmp_path / "peer.json"], cwd=JOBS, check=True)

    kinds, traces = ("cpu_op", "user_annotation"), job.traces()
    (step,) = traces.of("user_annotation", name="measured")
    ours = [e for e in traces.of(*kinds) if step["start_ns"] < e["start_ns"] < step["end_ns"]]
    theirs = json.loads((tmp_path / "peer.json").read_text())["traceEvents"]
    expected = Counter((e["cat"], e["name"]) for e in theirs if e.get("cat") in kinds)
    assert expected.total() > 500
    assert Counter((e["cat"], e["name"]) for e in ours) == expected


def test_ops_on_autograds_own_threads_are_seen(run):
    # Past 60 levels of reentrant backward, autograd hands the work to a thread of its own.
    job = run("""
        import torch

        class Deep(torch.autograd.Function):
            @staticmethod
            def forward(context, x, depth):
                context.depth = depth
                return x.clone()

            @staticmethod
            def backward(context, gradient):
                if context.depth:
                    with torch.enable_grad():
                        Deep.apply(torch.ones(1, requires_grad=True), context.depth - 1).backward()
                return gradient, None

        Deep.apply(torch.ones(1, requires_grad=True), 70).backward()
    """).succeeds()
    nodes = job.traces().of("cpu_op", name="DeepBackward")
    assert len(nodes) == 71
    assert len({node["tid"] for node in nodes}) > 1


def test_without_a_driver_cupti_is_never_called(run, build_standin):
    # The stand-in aborts the process on any call that comes before the driver's start.
    job = run("import torch; torch.ones(1)", KINESTREAM_LIBCUPTI=build_standin()).succeeds()
    assert "aten::ones" in job.traces().names("cpu_op")


def test_job_keeps_its_stdin_arguments_and_status(kinestream):
    script = 'read line; echo "$line|$1|$2"; exit 42'
    job = kinestream("run", "--", "sh", "-c", script, "sh", "two words", "--linger")
    job.tell("typed")
    assert (job.finish().stdout, job.status) == ("typed|two words|--linger\n", 42)


def test_job_starts_with_the_signal_state_that_it_would_have_had(kinestream):
    command = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    alone = subprocess.run(command, capture_output=True, text=True).stdout
    assert kinestream("run", "--", *command).succeeds().stdout == alone


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM])
def test_run_dies_of_the_signal_that_the_job_died_of(kinestream, number):
    assert kinestream("run", "--", "sh", "-c", f"kill -{number} $$").finish().status == -number


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to run", "to the group"])
def test_signal_reaches_the_job_once_and_all_is_drained(simulate, number, send):
    job = simulate(
        f"""
        import signal
        awaited = {{{number}, signal.SIGUSR1}}
        signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        signal.signal({number}, lambda *_: None)
        sim.init()
        print("ready", flush=True)
        while (got := signal.sigwait(awaited)) != signal.SIGUSR1:
            with sim.op("cleanup"):
                sim.launch("last")
            print("got", flush=True)
    """,
        init=False,
    )
    assert job.line() == "ready"
    send(job.process.pid, number)
    assert job.line() == "got"
    os.kill(job.process.pid, signal.SIGUSR1)
    assert job.succeeds().stdout == ""
    assert job.traces().links() == [("last", "cleanup")]
    assert not list(job.folder.rglob("*.part"))


def test_summary_names_top_kernels_links_drops_and_files(simulate):
    job = simulate("""
        for _ in range(3):
            with sim.op("aten::mm"):
                sim.launch("gemm", ns=2000)
        sim.launch("stray")
    """).succeeds()
    assert job.stderr.splitlines()[0].startswith("kinestream: live timeline at http://127.0.0.1:")
    for expected in ("75% of 4 simulated GPU", "3x  gemm <- aten::mm", "dropped: nothing"):
        assert expected in job.stderr
    assert "in kinestream-traces" in job.stderr.splitlines()[-1]


def _greeting():
    return frames.frame(frames.FrameType.FACTS, b"pid=1\0started_ns=1\0")


@pytest.mark.parametrize(
    ("sent", "complaint"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "does not speak the collector's protocol"),
        (struct.pack("<4sHHI", b"KSTM", 1, 2, 1 << 31), "2,147,483,648 bytes is over"),
        (struct.pack("<4sHHI", b"KSTM", 9, 1, 0), "protocol version 9"),
        (frames.frame(frames.FrameType.SHIPMENT, bytes(80)), "before its greeting"),
        (_greeting() + frames.frame(frames.FrameType.SHIPMENT, b"\xff" * 99), "do not add up"),
    ],
    ids=["garbled", "oversized", "newer", "rude", "inconsistent"],
)
def test_bad_peer_costs_only_its_own_connection(simulate, sent, complaint):
    job = simulate("""
        import os
        sim.launch("before")
        sim.checkpoint(os.environ["KINESTREAM_AGENT_SOCKET"])
        sim.launch("after")
    """)
    path = job.line()
    assert os.stat(os.path.dirname(path)).st_mode & 0o077 == 0
    with socket.socket(socket.AF_UNIX) as peer:
        peer.connect(path)
        peer.sendall(sent)
        while peer.recv(4096):
            pass
    assert job.succeeds().traces().names("kernel") == ["before", "after"]
    assert job.stderr.count(complaint) == 1
    assert not os.path.exists(os.path.dirname(path))
