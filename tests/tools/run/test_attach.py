"""`kinestream attach`, to jobs that were started without us."""

import contextlib
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import kinestream as api
import pytest
from kinestream.tools.client.remote import fetch

from tests.support import JOBS, KINESTREAM, PATIENCE_S, eventually, python_of, require

TIMES = int(os.environ.get("ATTACHMENTS", 2))
# Any process of ours may read it, as a job lets a debugger under Yama.
OPEN = "import ctypes; ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)\n"
RUN_JOB = (
    f"{OPEN}import runpy; runpy.run_path({str(JOBS / 'unprofiled.py')!r}, run_name='__main__')"
)
TRACES = "[gpu.standin_get(b'subscribed'), 'KINESTREAM_AGENT_SOCKET' in os.environ]"


@pytest.fixture
def unprofiled(start, with_driver):
    def unprofiled(python=sys.executable, script=RUN_JOB):
        job = start(python, "-c", script, **with_driver)
        assert job.line() == "ready"
        return job

    return unprofiled


def ask(job, question):
    job.tell(question)
    return job.line()


def stacks_of(agent):
    with contextlib.suppress(OSError):
        return json.dumps(fetch(agent.url, "stacks", None))
    return ""


@pytest.mark.parametrize("version", ["ours", "3.14"])
def test_attaching_again_and_again_gives_everything_and_changes_nothing(
    unprofiled, kinestream, version
):
    if version == "ours":
        require(shutil.which("gdb"), "gdb")
    python = sys.executable if version == "ours" else python_of(version)
    job = unprofiled(os.environ.get(f"ATTACH_PYTHON_{version.replace('.', '')}", python))
    has_torch = ask(job, "bool(has_torch)") == "True"
    ask(job, "os.environ.update(PYTHONPATH='/set/later')")
    for turn in range(TIMES):
        agent = kinestream("attach", job.process.pid, "--trace-dir", f"traces{turn}")
        agent.says(f"attached to pid {job.process.pid}")
        for kind in ("kernel", "cpu_op")[: 1 + has_torch]:
            eventually(lambda a=agent, kind=kind: a.metric("activities_total", kind=kind), kind)
        eventually(lambda agent=agent: "unprofiled.py" in stacks_of(agent))
        if turn == 0:
            assert ask(job, TRACES) == "[1, True]"
            assert ask(job, "os.environ['PYTHONPATH']").endswith("/site:/set/later")
            second = kinestream("attach", job.process.pid).finish()
            assert second.status == 1 and "it is profiled already" in second.stderr
        agent.process.send_signal(signal.SIGINT)
        assert "was killed" not in agent.succeeds().stderr
        eventually(lambda: ask(job, TRACES) == "[0, False]")
        eventually(lambda: ask(job, "os.environ['PYTHONPATH']") == "/set/later")
    agent.folder = agent.folder.with_name(f"traces{TIMES - 1}")
    kernels = agent.traces().of("kernel")
    assert {one["name"] for one in kernels} == {"gemm"}
    assert not has_torch or "launching" in agent.traces().names("gpu_user_annotation")
    assert job.succeeds().stdout == "the same\n" and job.stderr == ""


def test_a_job_that_never_imported_threading_ends_as_usual_while_attached(start, kinestream):
    require(shutil.which("gdb"), "gdb")
    waits = "import select\nprint(flush=True)\nwhile not select.select([0], [], [], 0.01)[0]: pass"
    job = start(sys.executable, "-S", "-c", OPEN + waits)
    job.line()
    agent = kinestream("attach", job.process.pid, "--no-trace")
    agent.says("attached to pid")
    job.tell()
    assert job.process.wait(PATIENCE_S) == 0 and "dropped: nothing" in agent.succeeds().stderr


def test_a_plain_python_loop_is_reported_by_line(unprofiled, kinestream, cli):
    require(shutil.which("gdb"), "gdb")
    loop = "def poll():\n    while not select.select([0], [], [], 0.01)[0]: pass\npoll()"
    job = unprofiled(script=f"{OPEN}import select\nprint('ready', flush=True)\n{loop}")
    agent = kinestream("attach", job.process.pid, "--trace-dir", "traces")
    agent.says("attached to pid")
    eventually(lambda: "poll" in stacks_of(agent))
    agent.process.send_signal(signal.SIGINT)
    folder = agent.succeeds().folder.with_name("traces")
    for path in (folder, *folder.glob("2*")):
        said = cli("report", path).succeeds().stdout
        assert "Main thread by line of code" in said and "poll (<string>:5)" in said


def test_a_ctrl_c_while_gdb_holds_the_job_still_reaches_it(unprofiled, kinestream, tmp_path):
    gdb = require(shutil.which("gdb"), "gdb")
    script = f"""{OPEN}
import select, signal
signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
print("ready", flush=True)
while not select.select([0], [], [], 0.01)[0]: pass
"""
    job = unprofiled(script=script)
    # The real gdb, which sends the signal as soon as it has stopped the job.
    (tmp_path / "gdb").write_text(
        f"#!/bin/sh\nfor commands; do :; done\n"
        f"sed -i '/^attach {job.process.pid}$/a shell kill -INT {job.process.pid}' $commands\n"
        f'exec {gdb} "$@"\n'
    )
    (tmp_path / "gdb").chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    agent = kinestream("attach", job.process.pid, "--no-trace", PATH=path)
    agent.says("attached to pid")
    assert job.succeeds().stdout == "interrupted\n" and agent.succeeds()


IMPORTING = f"""{OPEN}
import select, sys, time

def is_awaited():
    codes = [frame.f_code for frame in sys._current_frames().values()]
    return any(one.co_name == "acquire" and "importlib" in one.co_filename for one in codes)

def hold(event, arguments):
    if event == "import" and arguments[0] == "torch._C" and not held:
        held.append(print("ready", flush=True))
        while not is_awaited():
            time.sleep(0.01)

held = []
sys.addaudithook(hold)
import torch
while not select.select([0], [], [], 0.01)[0]:
    torch.ones(1)
"""


def test_attaching_in_the_middle_of_importing_torch_gives_ops(unprofiled, kinestream):
    require(shutil.which("gdb"), "gdb")
    job = unprofiled(script=IMPORTING)
    agent = kinestream("attach", job.process.pid, "--no-trace")
    eventually(lambda: agent.metric("activities_total", kind="cpu_op"))
    assert job.succeeds().stderr == "" and "warning" not in agent.succeeds().stderr


FAMILY = f"""{OPEN}
import subprocess, sys
children = []
def add():
    children.append(subprocess.Popen([sys.executable, "-c", {RUN_JOB!r}], stdin=subprocess.PIPE))
add()
import select
while True:
    if select.select([sys.stdin], [], [], 0.02)[0]:
        if not (line := sys.stdin.readline()):
            break
        if line == "add\\n":
            add()
        else:
            children[-1].stdin.write(line.encode()), children[-1].stdin.flush()
for child in children:
    child.communicate()
"""


def test_children_are_attached_too_and_all_let_go_when_the_agent_is_killed(unprofiled, kinestream):
    job = unprofiled(python_of("3.14"), FAMILY)
    agent = kinestream("attach", job.process.pid, "--no-trace")
    eventually(lambda: agent.stderr.count("attached to pid") == 2)
    assert ask(job, "add") == "ready"
    ask(job, "__import__('kinestream').mark('from a later child')")
    eventually(lambda: len(agent.samples("gpu_busy_seconds_total")) == 2)
    agent.process.kill()
    eventually(lambda: ask(job, "gpu.standin_get(b'subscribed')") == "0")
    assert job.succeeds().stdout == "the same\n" * 2 and job.stderr == ""


def test_with_no_gdb_stacks_and_readings_still_come_and_a_line_says_what_to_install(
    unprofiled, kinestream, with_driver
):
    script = f"{OPEN}import sys\ndef stuck(): sys.stdin.read()\nprint('ready', flush=True)\nstuck()"
    Path(with_driver["LD_LIBRARY_PATH"], "hung.py").write_text(script)
    job = unprofiled(
        script=f"import runpy; runpy.run_path('{with_driver['LD_LIBRARY_PATH']}/hung.py')"
    )
    pid, path = job.process.pid, Path(KINESTREAM).parent
    agent = kinestream("attach", pid, PATH=path, STANDIN_GPU_USER=pid, **with_driver)
    agent.says("only stacks and NVML are shown.*install gdb")
    eventually(lambda: "stuck (hung.py:3)" in kinestream("stacks", agent.url).finish().stdout)
    eventually(lambda: agent.metric("gpu_power_watts") == 300.5)
    eventually(lambda: agent.metric("line_main_thread_seconds_total", line="stuck (hung.py:3)"))
    assert "libcollector" not in Path(f"/proc/{pid}/maps").read_text()
    job.succeeds()
    agent.succeeds()  # with the job


def test_each_refusal_has_its_fix(start, kinestream, run):
    def refusal(pid, *before):
        refused = start(*before, KINESTREAM, "attach", pid).finish()
        assert refused.status == 1 and not refused.folder.exists()
        return refused.stderr

    shell = start("sh", "-c", "echo ready; read line")
    profiled = run("import os; print(os.getpid(), flush=True); input()", "--no-trace")
    closed = "import ctypes; ctypes.CDLL(None).prctl(4, 0); print('ready', flush=True); input()"
    private = start(sys.executable, "-c", closed)
    assert shell.line() == private.line() == "ready"
    assert "no such process" in refusal(2**22 + 1)
    assert "it is not Python; start it with" in refusal(shell.process.pid)
    assert f"ask its agent, as with `kinestream top {profiled.url}`" in refusal(profiled.line())
    powerless = ("setpriv", "--bounding-set=-all") * (os.geteuid() == 0)
    assert "denied; run this as root" in refusal(private.process.pid, *powerless)


RANKS = f"""{OPEN}
import os, select, sys, time, torch, torch.distributed as ranks

def train(rank):
    ranks.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
    loader = torch.utils.data.DataLoader(torch.ones(10**6, 1), num_workers=1)
    for step, _ in enumerate(loader):
        if step == 20 and rank == 0:
            print("ready", flush=True)
        time.sleep(0.03 if rank else 0.002)
        ranks.all_reduce(ends := torch.tensor(len(select.select([0], [], [], 0)[0])))
        if ends:
            return ranks.destroy_process_group()

if child := os.fork():
    train(0), os.waitpid(child, 0)
else:
    train(1)
"""


def test_ranks_that_are_attached_one_by_one_get_in_step_and_their_workers_are_no_ranks(
    unprofiled, kinestream, monkeypatch
):
    require(shutil.which("gdb"), "gdb")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    job = unprofiled(script=RANKS)
    agent = kinestream("attach", job.process.pid)
    agent.says("the others wait for rank 1")
    eventually(lambda: agent.stderr.count("attached to pid") == 4)
    assert "both claim" not in agent.stop().succeeds().stderr
    processes = api.report(agent.folder)["processes"]
    assert sorted(one["rank"] for one in processes if one["world_size"] and not one["helper"]) == [
        0,
        1,
    ]
    assert job.succeeds().stderr == ""
