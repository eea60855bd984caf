"""Whatever happens to the job, to gdb or to us, `attach` leaves the job as it was."""

import contextlib
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from kinestream.sources.collector.attach.keeper import thread_states

from tests.support import eventually, require

# posix_spawn waits as vfork does, uninterruptibly, until its child has opened the FIFO.
# epoll_wait ends with EINTR if its thread is ever stopped, so the witness sees each stop.
JOB = """
import ctypes, os, select, signal, sys, threading
libc, stops = ctypes.CDLL(None), 0
libc.prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)
os.mkfifo("fifo")

def block():
    actions, argv = ctypes.create_string_buffer(256), (ctypes.c_char_p * 2)(b"true")
    libc.posix_spawn_file_actions_init(actions)
    libc.posix_spawn_file_actions_addopen(actions, 9, b"fifo", os.O_RDONLY, 0)
    libc.posix_spawn(ctypes.byref(ctypes.c_int()), b"/bin/true", actions, None, argv, None)

def witness():
    global stops
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD})  # which would interrupt it too
    nothing = select.epoll()
    while libc.epoll_wait(nothing.fileno(), ctypes.create_string_buffer(64), 1, -1):
        stops += 1

def in_a_thread(work):
    threading.Thread(target=work, daemon=True).start()

in_a_thread(witness)
print("ready", flush=True)
while True:
    if select.select([0], [], [], 0.01)[0]:
        if not (line := sys.stdin.readline()):
            break
        print(eval(line), flush=True)
print("done")
"""


def states(job):
    return set(thread_states(job.process.pid).values())


def ask(job, question):
    job.tell(question)
    return job.line()


def block(job, call):
    job.tell(call)
    eventually(lambda: "D" in states(job))


def unblock(job, folder):
    os.close(os.open(folder / "fifo", os.O_WRONLY))
    job.line()


def goes_on(job):
    eventually(lambda: not states(job) & {*"DTt"}, "a job that runs")
    # gdb has a breakpoint in the loader, which would now end the job if it were left there.
    assert ask(job, "bool(ctypes.CDLL('libresolv.so.2'))") == "True"
    assert job.succeeds().stdout == "done\n" and job.stderr == ""


@pytest.fixture
def job(start):
    require(shutil.which("gdb"), "gdb")
    job = start(sys.executable, "-c", JOB)
    assert job.line() == "ready"
    return job


class PausedGdb:
    """The real gdb, which on its first run on the job waits at a line of its commands."""

    def __init__(self, folder, job, line, edit=""):
        self._folder, self.path = folder, f"{folder}:{os.environ['PATH']}"
        os.mkfifo(folder / "resume")
        (folder / "gdb").write_text(
            f"#!/bin/bash\nfor commands; do :; done\n"
            f"if grep -qx 'attach {job.process.pid}' $commands && [ ! -e {folder}/pid ]; then\n"
            f"  sed -i -e '{edit}' -e '/{line}/i shell echo '$$' >{folder}/pid; "
            f"read _ <{folder}/resume' $commands\nfi\n"
            f'exec {shutil.which("gdb")} "$@"\n'
        )
        (folder / "gdb").chmod(0o755)

    def wait(self):
        pid = self._folder / "pid"
        return int(eventually(lambda: pid.exists() and pid.read_text()))

    def resume(self):
        (self._folder / "resume").write_text("\n")


@pytest.fixture
def paused_gdb(job, tmp_path):
    yield lambda *place: PausedGdb(tmp_path, job, *place)
    # After a failure it may still wait, and hold the job.
    with contextlib.suppress(OSError):
        os.close(os.open(tmp_path / "resume", os.O_WRONLY | os.O_NONBLOCK))


def has_ended(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


@pytest.mark.parametrize("call", ["block()", "in_a_thread(block)"])
def test_a_job_in_an_uninterruptible_wait_is_not_stopped_until_that_ends(
    job, kinestream, tmp_path, call
):
    block(job, call)
    agent = kinestream("attach", job.process.pid, "--no-trace")
    agent.says("only stacks and NVML until none of its threads is in an uninterruptible wait")
    eventually(lambda: b"<module>" in agent.get("stacks"))
    if call == "block()":
        agent.stop().succeeds()
        unblock(job, tmp_path)
        assert ask(job, "stops") == "0"  # by neither gdb nor py-spy
    else:
        assert job.line() and ask(job, "stops") == "0"
        (tmp_path / "fifo").write_text("")
        agent.says("attached to pid")
        assert ask(job, "stops") != "0"
    goes_on(job)


@pytest.mark.parametrize(("call", "is_killed"), [("block()", False), ("in_a_thread(block)", True)])
def test_a_wait_that_begins_just_after_we_looked_leaves_no_thread_stopped(
    job, kinestream, paused_gdb, tmp_path, call, is_killed
):
    gdb = paused_gdb("^attach ")
    agent = kinestream("attach", job.process.pid, "--no-trace", PATH=gdb.path)
    pid = gdb.wait()
    keeper = os.getsid(pid)
    os.kill(keeper, signal.SIGSTOP)  # or it would see the wait before gdb does
    block(job, call)
    gdb.resume()
    tasks = Path(f"/proc/{job.process.pid}/task")
    eventually(
        lambda: any(
            "State:\tD" in status and "SigPnd:\t0000000000040000" in status
            for status in (path.read_text() for path in tasks.glob("*/status"))
        ),
        "gdb's SIGSTOP",
    )
    if is_killed:
        agent.process.kill()
    os.kill(keeper, signal.SIGCONT)
    eventually(lambda: has_ended(pid) and has_ended(keeper))
    assert "D" in states(job) and not states(job) & {*"Tt"}
    unblock(job, tmp_path)
    if not is_killed:
        agent.says(f"attached to pid {job.process.pid}")
    goes_on(job)


def test_a_thread_cannot_begin_such_a_wait_while_gdb_calls(job, kinestream, paused_gdb, tmp_path):
    """gdb would wait for it with the main thread's registers in its hands."""
    os.mkfifo(tmp_path / "go")
    ask(job, "in_a_thread(lambda: (open('go').close(), block()))")
    slow_call = "s/^if /call ((int (*)(int))usleep)(300000)\\nif /"
    gdb = paused_gdb("^set .code = ", slow_call)
    agent = kinestream("attach", job.process.pid, "--no-trace", PATH=gdb.path)
    gdb.wait()
    with open(tmp_path / "go", "r+b", 0):  # the thread is free to go on, as soon as it runs
        gdb.resume()
        agent.says("attached to pid")
        eventually(lambda: "D" in states(job))
    (tmp_path / "fifo").write_text("")
    goes_on(job)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_signals_for_us_do_not_reach_gdb_between_its_calls(job, kinestream, paused_gdb, number):
    gdb = paused_gdb("^if ")
    agent = kinestream("attach", job.process.pid, "--no-trace", PATH=gdb.path)
    pid = gdb.wait()
    keeper = os.getsid(pid)
    os.killpg(agent.process.pid, number)
    for sent in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
        os.kill(keeper, sent), os.kill(pid, sent)  # as systemd does, to all that we have started
    assert agent.finish().status == (-number if number == signal.SIGKILL else 0)
    assert not has_ended(pid) and not has_ended(keeper)
    gdb.resume()
    eventually(lambda: has_ended(keeper))
    goes_on(job)


def test_a_call_that_never_returns_is_unwound_and_gdb_is_not_killed(job, kinestream, paused_gdb):
    gdb = paused_gdb("^attach ", "s/&mmap/\\&pause/")
    agent = kinestream("attach", job.process.pid, "--no-trace", PATH=gdb.path)
    gdb.wait(), gdb.resume()
    agent.says("only stacks and NVML are shown.*gdb failed")
    goes_on(job)


@pytest.mark.parametrize("when", ["before", "^if "])
def test_a_stopped_job_stays_stopped_and_is_attached_to_when_it_goes_on(
    job, kinestream, paused_gdb, when
):
    gdb = paused_gdb(when)
    if when == "before":
        job.process.send_signal(signal.SIGSTOP)
    agent = kinestream("attach", job.process.pid, "--no-trace", PATH=gdb.path)
    if when != "before":
        gdb.wait()
        job.process.send_signal(signal.SIGSTOP)
        gdb.resume()
    agent.says("until it is no longer stopped" if when == "before" else "has only stacks")
    eventually(lambda: states(job) == {"T"})
    job.process.send_signal(signal.SIGCONT)
    agent.says("attached to pid")
    goes_on(job)


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        ("1i set no-such-thing on", "failed: .*"),
        ("/^end/a set var $pc = 0", "that process did not go on"),
    ],
    ids=["refuses a command", "corrupts a register"],
)
def test_a_gdb_that_fails_on_a_throwaway_child_never_sees_the_job(
    job, kinestream, tmp_path, edit, said
):
    (tmp_path / "gdb").write_text(
        f"#!/bin/sh\nfor commands; do :; done\nsed -i '{edit}' $commands\n"
        f'exec {shutil.which("gdb")} "$@"\n'
    )
    (tmp_path / "gdb").chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    agent = kinestream("attach", job.process.pid, "--no-trace", PATH=path)
    agent.says(f"only stacks and NVML are shown.*of our own, and {said}.*install gdb 14")
    eventually(lambda: b"<module>" in agent.get("stacks"))
    assert ask(job, "stops") == "0"
    goes_on(job)
    agent.succeeds()
