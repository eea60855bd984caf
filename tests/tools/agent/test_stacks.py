"""From a real job to a line of its code."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from kinestream.sources.collector.injection import collector_path

from tests.browsing import Tab
from tests.support import JOBS, KINESTREAM, Traces, eventually, python_of, require, shared

# With no import of torch or of kinestream, so that any Python runs it.
PRELUDE = """
import ctypes, itertools, os, sys, threading, time, _kinestream_job
if os.environ.get("DENY"):
    ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE
collector, numbers = _kinestream_job.collector(), itertools.count()

def steps(count, work=lambda number: time.sleep(0.01)):
    for number in itertools.islice(numbers, count):
        work(number)
        collector.ks_step(b'{"step":%d}' % number)
"""
STALLS = f"""{PRELUDE}
def augment(number):
    time.sleep(1.2 if number == 30 else 0.02)  # augment

def take_lock():
    lock = threading.Lock()
    lock.acquire()
    threading.Thread(target=lambda: (input(), lock.release())).start()
    lock.acquire()  # take_lock

def keep_gil():
    libc = ctypes.PyDLL(None)
    libc.sigwait(ctypes.byref(ctypes.c_uint64(1 << 9)), ctypes.byref(ctypes.c_int()))  # keep_gil

__import__("signal").pthread_sigmask(0, [10])
print(os.getpid(), flush=True)
input()
steps(40, augment)
take_lock()
steps(40)
keep_gil()
"""


def place(function, script, file="job.py"):
    """The label of the line that has the function's name as a comment."""
    (at,) = [at for at, text in enumerate(script.split("\n"), 1) if text.endswith(f"# {function}")]
    return f"{function} ({file}:{at})"


def lines_of(incidents):
    return [incident["details"].get("line", {}).get("label") for incident in incidents]


def without_ptrace():
    """Root may read even a process that has forbidden it."""
    return (
        ()
        if os.geteuid()
        else (require(shutil.which("setpriv"), "setpriv"), "--bounding-set=-sys_ptrace")
    )


@pytest.mark.parametrize("trainer", ["hf_trainer", "lightning_trainer"])
def test_three_stalls_in_an_unmodified_trainer_each_get_their_line(kinestream, report_on, trainer):
    # Samples fall at random. At 20 Hz, five stalls of 0.3 s are off by a tenth on average.
    options = "--files", "store", "--slow-step-factor", 5, "--stack-hz", 100
    job = kinestream("run", *options, "--", sys.executable, JOBS / f"{trainer}.py").succeeds()
    report, script = report_on(job.folder, "--top", 50), (JOBS / "planted.py").read_text()
    found = {line["label"]: line for line in report["processes"][0]["lines"]}
    planted = json.loads(job.stdout.splitlines()[-1])
    assert len(planted) == 3
    for function, spent_ns in planted.items():
        line = found[place(function, script, "planted.py")]
        assert line["total_ns"] == pytest.approx(spent_ns, rel=0.2), function
    checkpoint = place("write_checkpoint", script, "planted.py")
    assert checkpoint in lines_of(report["incidents"])


def test_a_stall_in_an_optimizers_closure_is_not_blamed_on_the_optimizer(kinestream):
    case = shared("cases/stall_in_closure.py")
    job = kinestream("run", "--observer", "jsonl", "--", sys.executable, case).succeeds()
    assert lines_of(job.incidents("slow_step", step=12)) == ["augment (stall_in_closure.py:8)"]


@pytest.mark.parametrize(
    ("version", "is_denied"),
    [*((f"3.{minor}", False) for minor in range(10, 15)), ("3.10", True), ("3.14", True)],
)
def test_a_slow_step_a_lock_and_a_kept_gil_each_name_their_line(
    start, report_on, tmp_path, version, is_denied
):
    (tmp_path / "job.py").write_text(STALLS)
    options = "--hang-seconds", 2, "--observer", "jsonl"
    command = KINESTREAM, "run", *options, "--", python_of(version), "job.py"
    job = start(*(without_ptrace() if is_denied else ()), *command, DENY="1" * is_denied)
    pid, places = int(job.line()), [place(one, STALLS) for one in ("take_lock", "keep_gil")]
    eventually(lambda: b'"<module>"' in job.get("stacks"))  # a job does not wait for the agent
    for line in places:
        job.tell()
        eventually(lambda line=line: line in lines_of(job.incidents("hang", cause="steps")))
    assert job.incidents("hang")[-1]["details"]["stacks"][0]["thread"] == "MainThread"
    ((group,),) = [one["groups"] for one in json.loads(job.get("stacks"))["jobs"]]
    assert [one["function"] for one in group["threads"][0]["frames"]] == ["<module>", "keep_gil"]
    (stuck,) = job.samples("stuck_rank")
    assert stuck.labels["line"] == places[1]
    os.kill(pid, 10)
    assert job.succeeds().stderr.count("add the SYS_PTRACE capability") == is_denied
    assert {place("augment", STALLS), *places} <= {*lines_of(report_on(job.folder)["incidents"])}


def test_a_process_that_denies_reading_is_asked_to_let_the_agent_alone_in(start, tmp_path):
    """Yama's rule, played by a process that forbids reading until it names a reader."""
    (tmp_path / "yama.c").write_text("""
        #include <stdio.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        int prctl(int option, long value, long a, long b, long c) {
            if (option == 0x59616d61)
                dprintf(1, "%ld\\n", value), option = 4, value = 1;
            return syscall(SYS_prctl, option, value, a, b, c);
        }
    """)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "yama.so", "yama.c"], cwd=tmp_path, check=True)
    script = "env", f"LD_PRELOAD={tmp_path}/yama.so", sys.executable, "-c", f"{PRELUDE}\ninput()"
    job = start(*without_ptrace(), KINESTREAM, "run", "--", *script, DENY=1)
    assert int(job.line()) == job.agent_pid
    # Asking for the stacks ends py-spy's recording early.
    eventually(lambda: job.get("stacks") and job.metric("activities_total", kind="other"))
    job.tell()
    assert {
        one["args"]["Python stack rate"] for one in job.succeeds().traces().of("python_stack")
    } == {20}
    assert "SYS_PTRACE" not in job.stderr


def test_doctor_says_whether_stacks_can_be_sampled_and_the_fix(start, tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "private/sitecustomize.py").write_text(
        "import ctypes; ctypes.CDLL(None).prctl(4, 0)"
    )
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\nPYTHONPATH=$PYTHONPATH:{tmp_path}/private exec {python_of("3.10")} "$@"'
    )
    python.chmod(0o755)
    said = start(*without_ptrace(), KINESTREAM, "doctor", "--python", python).finish().stdout
    assert re.search(r"note +stacks .* is denied here\n +fix: add the SYS_PTRACE capability", said)


def test_steps_that_stop_in_a_lull_are_no_hang_and_on_a_lock_they_are(run):
    """For the agent's reading of a real thread. test_lines.py has the rules."""
    script = f"""{PRELUDE}
import select

def serve():
    select.select([0], [], [])  # serve
    input()

def take_lock():
    lock = threading.Lock()
    lock.acquire()
    threading.Thread(target=lambda: (input(), lock.release())).start()
    lock.acquire()  # take_lock

for pause in (serve, take_lock):
    steps(40)
    pause()
"""
    job = run(script, "--hang-seconds", 1, "--observer", "jsonl")
    lull = place("serve", script)
    eventually(lambda: job.metric("line_main_thread_seconds_total", line=lull) > 1.8)
    job.tell()
    eventually(lambda: job.incidents("hang"))
    job.tell()
    assert lines_of(job.succeeds().incidents("hang")) == [place("take_lock", script)]


def test_with_a_rate_of_zero_nothing_is_sampled_and_the_commands_say_so(run, cli):
    job = run(f"{PRELUDE}\nsteps(3)\nprint(flush=True)\ninput()", "--stack-hz", 0)
    job.line()
    eventually(lambda: job.metric("activities_total", kind="instant"))
    asked = cli("stacks", job.url)
    assert asked.status == 1 and "--stack-hz is 0" in asked.stderr
    job.tell()
    assert not job.succeeds().traces().of("python_stack")
    assert "no Python stacks" in cli("report", job.folder, "--flame", "f").stderr


TRAINING = """
import time, torch

def decode(items):
    time.sleep(0.08)  # decode
    return torch.ones(4)

def größe():
    time.sleep(0.05)  # größe

größe.__code__ = größe.__code__.replace(co_filename="/x/<img src=x onerror=alert(1)>.py")
model = torch.nn.Linear(4, 4).cuda()
optimizer = torch.optim.SGD(model.parameters())
model(torch.ones(4).cuda())
torch.compile(lambda x: x + 1, backend=lambda graph, _: time.sleep(0.5) or graph)(torch.ones(1))
for inputs in torch.utils.data.DataLoader(range(10**6), collate_fn=decode, num_workers=1):
    model(inputs.cuda()).sum().backward()
    größe()
    optimizer.step()
    if __import__("select").select([0], [], [], 0)[0]:
        break
"""


def test_lines_workers_and_compilation_reach_every_place(
    on_cuda, kinestream, report_on, broker, page, tmp_path
):
    nats = broker()
    hub = kinestream("serve", "--socket", "hub", "--subscribe", nats.url, "--no-trace")
    options = "--publish", nats.url, "--publish-summaries"
    job = on_cuda(TRAINING, *options)
    label = "größe (<img src=x onerror=alert(1)>.py:9)"
    for agent in (job, hub):
        eventually(lambda agent=agent: agent.is_ready())
        eventually(lambda agent=agent: agent.metric("line_gpu_idle_seconds_total", line=label) > 1)
        assert agent.metric("gpu_idle_seconds_total", cause="compilation") >= 0.5
    tab, subscriber = Tab(page, job.url), job.viewer()
    asked = (
        kinestream("stacks", hub.url, "--frames", 99),
        kinestream("top", job.url, "--seconds", 60),
    )
    (tmp_path / "steps.conf").write_text("ACTIVITIES_ITERATIONS=5")
    capture = kinestream("capture", job.url, "--config", "steps.conf", "-o", "saved")
    tab.shows("#answers", label)
    page.click("#flame-toggle")
    page.select_option("#flame-weight", "idle")
    tab.shows("#flame-title", "of GPU idle time")
    tab.until(f"app.flameGraph.boxes.some(one => one.frame.label === {label!r})")
    assert "MainThread, at " in asked[0].succeeds().stdout and "<module>  /" in asked[0].stdout
    assert re.search(rf"Idle by line of code.*{re.escape(label)}", asked[1].succeeds().stdout, re.S)
    capture.succeeds()
    captured = Traces(tmp_path / "saved")
    ops = captured.of("cpu_op", name="aten::linear")
    assert len(ops) == 5
    assert max(one["end_ns"] for one in captured.of("python_stack")) >= ops[-1]["start_ns"]
    subscriber.wait_for(
        lambda: label in [one.name for one in subscriber.activities("python_stack")]
    )
    tab.press(" ", "0")
    page.fill("#search", "größe")
    page.click("#next")
    tab.shows("#details", "Stack, innermost first")
    page.close()
    job.tell()
    job.succeeds()

    (window,) = job.folder.glob("*Z")
    stored, filed = (
        report_on(one, "--flame", f"{at}") for at, one in enumerate((job.folder, window))
    )
    lines = [
        {one["label"]: one["total_ns"] for one in report["processes"][0]["devices"][0]["lines"]}
        for report in (stored, filed)
    ]
    assert lines[0][label] == pytest.approx(lines[1][label], rel=0.1)
    assert stored["processes"][0]["worker_lines"][0]["label"] == "decode (job.py:5)"
    for flame in (json.loads((tmp_path / name).read_text()) for name in "01"):
        (idle,) = [one for one in flame["profiles"] if "GPU idle time (simulated)" in one["name"]]
        names = [flame["shared"]["frames"][own[-1]]["name"] for own in idle["samples"]]
        own_ns = sum(ns for name, ns in zip(names, idle["weights"], strict=True) if name == label)
        assert own_ns == pytest.approx(lines[0][label], rel=0.1)


def test_a_python_that_the_sampler_cannot_read_loses_only_its_stacks(kinestream, tmp_path):
    (tmp_path / "future.c").write_text("""
        #include <stdio.h>
        #include "collector.h"
        int main(void) {
            ks_watch_python(&(struct ks_python){.version = 399});
            ks_start();
            ks_point(11, "still here", NULL);
            return getchar() != '\\n';
        }
    """)
    library = collector_path()
    subprocess.run(["cc", "-I", library.parent, "future.c", library], cwd=tmp_path, check=True)
    job = kinestream("run", "--", "./a.out")
    job.says("only in hangs and slow steps: py-spy: ")
    job.tell()
    assert job.succeeds().traces().names("instant") == ["still here"]
    assert job.stderr.count("py-spy") == 1 and "dropped: nothing" in job.stderr
