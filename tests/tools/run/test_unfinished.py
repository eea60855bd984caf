"""However a run ends, what `report` reads afterwards is whole or says what it lacks."""

import ctypes
import json
import os
import random
import shutil
import signal
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path

import kinestream
import pytest
from kinestream.stream.wire.store.writers import writers_in
from kinestream.tools.bench.faults import Machine

from tests.stores import sql
from tests.support import KINESTREAM, Traces, eventually, require, trace_paths

# For each number that it reads, it makes so many units, and says when.
UNITS = """
    import os, sys, time, kinestream
    made = 0
    for line in sys.stdin:
        if line == "die\\n":
            os.kill(os.getpid(), 9)
        began_ns = time.time_ns()
        for made in range(made + 1, made + 1 + int(line)):
            with kinestream.span("unit", number=made):
                pass
        print(made, began_ns, time.time_ns(), flush=True)
"""
TRAINING = """
    import os, time, kinestream
    for step in range(10**6):
        with sim.op("aten::mm"):
            sim.launch("gemm", ns=9_000_000)
        sim.wait()
        if os.path.exists("slow"):
            os.remove("slow")
            time.sleep(1)
        kinestream.step()
"""
ONLY_UNITS = "--activities", "user_annotation", "--stack-hz", 0
SEEDS = range(int(os.environ.get("FAULT_SEEDS", 6)))


@pytest.fixture
def machine(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("machine"))
    yield machine
    machine.set_disk()


def has_stored(job):
    return list(job.folder.glob("store/processes/*"))


def stored_count(job):
    return sql(job.folder, "select count(*) from activities")[0][0]


def kill_together(job):
    """As Slurm does. All stop first, so that none sees another end."""
    agent = job.agent_pid
    for number in (signal.SIGSTOP, signal.SIGKILL):
        os.kill(agent, number)
        os.killpg(job.process.pid, number)
    job.finish()
    eventually(lambda: not any(run["being_recorded"] for run in runs_in(job.folder)))


def runs_in(folder):
    try:
        return kinestream.report(folder)["runs"]
    except kinestream.KinestreamError:
        return []


def test_killed_together_the_part_file_completes_the_store_and_every_reader_says_so(
    simulate, cli, report_on, tmp_path
):
    job = simulate(TRAINING, "--stack-hz", 0, "--observer", "jsonl")
    eventually(lambda: has_stored(job))
    (tmp_path / "slow").touch()
    eventually(lambda: job.incidents("slow_step"))
    (part,) = job.folder.rglob("*.part")
    size = part.stat().st_size
    eventually(lambda: part.stat().st_size > size + 1000)
    kill_together(job)

    alone = report_on(part)
    both = report_on(job.folder)
    assert both["activities"] == alone["activities"] >= stored_count(job)
    assert both["kernels"] == alone["kernels"] and both["kernels"][0]["count"] > 100
    steps = [[step["number"] for step in one["processes"][0]["steps"]] for one in (both, alone)]
    assert steps[0] == steps[1] == list(range(len(steps[0])))
    assert [one["text"] for one in both["incidents"]] == [one["text"] for one in alone["incidents"]]
    assert both["incidents"] and both["runs"][0]["unfinished"] and alone["runs"][0]["unfinished"]
    assert [loss["reason"] for loss in both["dropped"]] == ["unfinished_run"]

    assert "Run 1 is unfinished" in cli("report", job.folder).succeeds().stdout
    assert "Run 1 is unfinished" in cli("export", job.folder, "-o", "out").succeeds().stderr
    exported = Traces(tmp_path / "out")
    assert len(exported.of("kernel")) == both["kernels"][0]["count"]
    assert "Run 1 is unfinished" in cli("report", "out").succeeds().stdout
    gate = cli("diff", job.folder, job.folder, "--fail-over", 5, "--json")
    assert json.loads(gate.stdout)["not_comparable"][0]["reason"] == "cut_short"


@pytest.mark.parametrize("selection", [{}, {"run": "last"}])
def test_with_no_store_a_part_file_says_whether_its_writer_is_alive(run, selection):
    def state():
        report = kinestream.report(job.folder, **selection)
        (own,), reasons = report["runs"], [loss["reason"] for loss in report["dropped"]]
        return own["unfinished"], own["being_recorded"], reasons

    job = run(UNITS, *ONLY_UNITS, "--files", "chrome")
    job.tell("7")
    eventually(lambda: runs_in(job.folder))
    assert state() == (True, True, [])
    kill_together(job)
    assert state() == (True, False, ["unfinished_file"])


def test_part_file_that_is_finished_while_report_reads_its_folder_counts_once(run, monkeypatch):
    (job := run(UNITS, *ONLY_UNITS)).tell("7")
    (finished,) = trace_paths(job.succeeds().folder)
    listed = {finished.with_name(f"{finished.name}.part"): False}
    monkeypatch.setattr("kinestream.tools.inputs.find_files", lambda _: listed)
    assert kinestream.report(job.folder)["activities"] == 7


def test_live_run_keeps_the_loss_of_a_file_that_an_earlier_agent_left(run):
    def reasons():
        return {loss["reason"] for loss in kinestream.report(job.folder)["dropped"]}

    began_ns, job = time.time_ns(), run(UNITS, *ONLY_UNITS, "--files", "chrome")
    job.tell("7")
    eventually(lambda: runs_in(job.folder))
    os.kill(job.agent_pid, signal.SIGKILL)
    job.says("repaired")
    job.tell("3")
    eventually(lambda: kinestream.report(job.folder)["activities"] == 10)
    live = reasons()
    job.succeeds()
    assert "unfinished_file" in live & reasons()
    assert runs_in(job.folder)[0]["start_ns"] > began_ns  # also with the note of that loss


def test_page_says_that_a_run_is_unfinished(run, kinestream, page):
    job = run(UNITS)
    job.tell("10")
    eventually(lambda: has_stored(job))
    kill_together(job)
    page.goto(kinestream("view", job.folder).url)
    page.get_by_text("Run 1 is unfinished: no ending was recorded").wait_for()
    page.get_by_text("some dropped").wait_for()


def test_killed_before_the_first_commit_the_run_comes_from_its_part_file(run):
    run("import kinestream; kinestream.mark('an earlier run')").succeeds()
    job = run(UNITS, *ONLY_UNITS)
    job.tell("7")
    eventually(lambda: list(job.folder.glob("store/.writers/*")))
    eventually(
        lambda: sum(len(batch) for part in job.folder.rglob("*.part") for batch in read(part))
    )
    kill_together(job)
    report = kinestream.report(job.folder, run="last")
    assert (report["activities"], report["runs"][0]["unfinished"]) == (7, True)


def read(path):
    try:
        return list(kinestream.read(path))
    except kinestream.KinestreamError:
        return []


@pytest.mark.parametrize("trouble", ["is_full", "is_frozen"])
def test_disk_that_fails_until_the_end_holds_up_nobody_and_is_declared(run, machine, trouble):
    job = run(UNITS + "    sys.exit(3)", *ONLY_UNITS, **machine.environment)
    job.tell("10")
    eventually(lambda: has_stored(job))
    machine.set_disk(**{trouble: True})
    job.tell("1000")
    assert job.finish().status == 3
    assert "dropped: nothing" not in job.stderr and "did not finish in time" not in job.stderr
    assert "dropped: " in job.stderr
    report = kinestream.report(job.folder)
    (loss,) = report["dropped"]
    assert (report["activities"], report["runs"][0]["unfinished"]) == (10, True)
    assert loss["start_ns"] <= int(job.stdout.split()[-2]) <= loss["end_ns"]


def test_folder_that_is_frozen_from_the_start_does_not_keep_the_job_from_starting(run, machine):
    machine.set_disk(is_frozen=True)
    job = run(UNITS, *ONLY_UNITS, **machine.environment)
    job.tell("10")
    assert job.line().startswith("10 ")
    job.says("kinestream-traces does not answer")
    machine.set_disk()
    assert kinestream.report(job.succeeds().folder)["activities"] == 10


BLOCKED = """
import os, threading
def observe(event, session):
    os.write(2, b"thread %d blocks\\n" % threading.get_native_id())
    threading.Event().wait()
"""


def test_run_ends_and_frees_its_streams_though_a_thread_of_its_agent_cannot_die(run, tmp_path):
    """A tracer that never answers holds a thread as a frozen file system does.

    It is a blocked thread, since a tracer can stop any other while that has the GIL.
    """
    (tmp_path / "blocked.py").write_text(BLOCKED)
    job = run(UNITS + "    sys.exit(3)", "--observer", "blocked:observe", PYTHONPATH=tmp_path)
    job.tell("1")
    job.line(), job.get("healthz")
    thread = int(job.says(r"thread (\d+) blocks")[1])
    seize, stop_at_exit = 0x4206, 0x40
    ptrace = ctypes.CDLL(None).ptrace
    require(ptrace(seize, thread, None, ctypes.c_void_p(stop_at_exit)) == 0, "ptrace rights")
    try:
        assert job.finish().status == 3
        assert Path(f"/proc/{thread}").exists() and not job._reader.is_alive()
    finally:
        ptrace(17, thread, None, None)


def test_agent_that_does_not_finish_in_time_leaves_an_unfinished_run(start, machine, tmp_path):
    (tmp_path / "job.py").write_text(UNITS.replace("\n    ", "\n"))
    impatient = (
        "from kinestream.tools import cli; from kinestream.tools.run import agent_process; "
        "agent_process.DRAIN_SECONDS = 0; cli.main()"
    )
    command = sys.executable, "-c", impatient, "run", "--", sys.executable, "job.py"
    job = start(*command, **machine.environment)
    job.tell("10")
    eventually(lambda: has_stored(job))
    machine.set_disk(is_frozen=True)  # or it may finish before `run` looks
    job.finish().says("did not finish in time")
    eventually(lambda: not kinestream.report(job.folder)["runs"][0]["being_recorded"])
    assert kinestream.report(job.folder)["dropped"][0]["reason"] == "unfinished_run"


def test_what_a_replaced_agent_left_in_its_part_file_is_read_also_in_a_copy(run, tmp_path):
    job = run(UNITS, *ONLY_UNITS)
    job.tell("10")
    eventually(lambda: has_stored(job))
    job.tell("100")
    (part,) = job.folder.rglob("*.part")
    eventually(lambda: sum(map(len, read(part))) == 110)
    os.kill(job.agent_pid, signal.SIGKILL)
    job.says("starting another")
    job.tell("1000")
    shutil.copytree(job.succeeds().folder, tmp_path / "copy", copy_function=shutil.copy)
    for folder in (job.folder, tmp_path / "copy"):
        report = kinestream.report(folder)
        assert [run["unfinished"] for run in report["runs"]] == [False]
        assert [loss["reason"] for loss in report["dropped"]] == ["died"]
        assert report["activities"] == sum(map(len, read(folder))) == 1110


@pytest.mark.parametrize("is_first", [True, False], ids=["first commit", "later commit"])
def test_commit_that_is_cut_short_after_any_table_counts_nothing_twice(run, tmp_path, is_first):
    job, before = run(UNITS, *ONLY_UNITS), tmp_path / "before"
    job.tell("10")
    if not is_first:
        eventually(lambda: has_stored(job))
        shutil.copytree(job.folder / "store", before)
    job.tell("100")
    eventually(lambda: has_stored(job) and sum(map(len, read(job.folder))) == 110)
    (part,), (agent,) = job.folder.rglob("*.part"), writers_in(job.folder / "store")
    eventually(lambda: sum(map(len, read(part))) == 110)
    os.kill(job.agent_pid, signal.SIGKILL)
    job.says("starting another")
    job.tell("1000")
    job.succeeds()

    for table in reversed(("digests", "minutes", "steps", "readings", "activities", "processes")):
        for path in job.folder.glob(f"store/{table}/*{agent}*"):
            path.unlink()
        for path in before.glob(f"{table}/*"):
            shutil.copy(path, job.folder / "store" / table)
        report, cut = kinestream.report(job.folder), f"cut short before {table}"
        numbers = Counter(unit.metadata["number"] for batch in read(job.folder) for unit in batch)
        assert (report["activities"], max(numbers.values())) == (1110, 1), cut
        assert numbers.keys() >= {*range(1, 11 if before.exists() else 111), *range(111, 1111)}, cut
        assert [loss["reason"] for loss in report["dropped"]] == ["died"], cut


def test_job_under_serve_is_unfinished_only_if_it_outlives_its_agent(start, tmp_path):
    (tmp_path / "job.py").write_text(textwrap.dedent(UNITS))
    agent = start(KINESTREAM, "serve", "--socket", "agent.sock", *ONLY_UNITS)
    agent.says("jobs join with")
    joining = KINESTREAM, "run", "--attach", "agent.sock", "--job"
    (short := start(*joining, "short", "--", sys.executable, "job.py")).tell("5")
    short.succeeds()

    def is_stored():
        """Until then its trace file is finished and the store lacks it, which is no loss."""
        runs = runs_in(agent.folder)
        assert all(run["being_recorded"] or not run["unfinished"] for run in runs)
        return runs and not runs[0]["unfinished"]

    eventually(is_stored)
    (long := start(*joining, "long", "--", sys.executable, "job.py")).tell("7")
    eventually(lambda: agent.metric("activities_total") == 12)
    agent.stop().succeeds()
    report = kinestream.report(agent.folder)
    assert [run["unfinished"] for run in report["runs"]] == [False, True]
    assert (report["activities"], report["dropped"][0]["reason"]) == (12, "unfinished_run")
    long.succeeds()


def test_gpu_whose_records_were_held_back_at_the_kill_is_not_idle(simulate):
    job = simulate("""
        import time, kinestream
        sim.launch("first")
        sim.flush()
        sim.launch("endless", ns=100 * 10**9)
        while True:
            time.sleep(0.05)
            kinestream.step()
    """)
    eventually(lambda: has_stored(job))
    kill_together(job)
    whole = kinestream.report(job.folder)
    part = kinestream.report(job.folder, start=whole["start_ns"] + 1)
    assert part["processes"][0]["devices"][0]["split_ns"]["idle"] < 10**9
    assert whole["dropped"][0]["start_ns"] < whole["start_ns"] + 2 * 10**9


class Storm:
    """Troubles for one job, between bursts of its units."""

    def __init__(self, job, machine, chance):
        self.job, self.machine, self.chance, self.bursts = job, machine, chance, []

    def burst(self, most=2000):
        self.job.tell(str(self.chance.randint(most // 2, most)))
        self.bursts.append(tuple(map(int, self.job.line().split())))

    def pass_time(self):
        time.sleep(self.chance.choice([0, 0.2, 1, 4.5]))  # not a wait: it places the next trouble

    def starve(self):
        os.kill(agent := self.job.agent_pid, signal.SIGSTOP)
        self.burst(40_000)
        os.kill(agent, signal.SIGCONT)

    def kill_agent(self):
        restarts = self.job.stderr.count("starting another")
        os.kill(self.job.agent_pid, signal.SIGKILL)
        eventually(lambda: self.job.stderr.count("starting another") > restarts)

    def fill(self):
        self.machine.set_disk(is_full=True)

    def empty(self):
        self.machine.set_disk()

    def end(self):
        ending = self.chance.choice(["exit", "exit", "job killed", "all killed"])
        if ending == "all killed":
            kill_together(self.job)
        elif ending == "job killed":
            self.job.tell("die")
        self.job.finish()


@pytest.mark.parametrize("seed", SEEDS)
def test_under_random_troubles_produced_is_delivered_plus_declared(run, machine, tmp_path, seed):
    (tmp_path / "small.conf").write_text("ACTIVITIES_MAX_GPU_BUFFER_SIZE_MB=1")
    job = run(UNITS, *ONLY_UNITS, "--config", "small.conf", **machine.environment)
    storm = Storm(job, machine, chance := random.Random(seed))
    storm.burst()
    eventually(lambda: has_stored(job))
    troubles = [storm.starve, storm.starve, storm.fill, storm.empty, storm.kill_agent]
    for trouble in chance.choices(troubles, k=3):
        trouble()
        storm.burst()
        storm.pass_time()
    storm.end()

    report = kinestream.report(job.folder)
    arrived = Counter(
        unit.metadata["number"]
        for batch in kinestream.read(job.folder)
        for unit in batch
        if not unit.metadata.get("unfinished")
    )
    assert max(arrived.values()) == 1
    periods = [
        (loss["start_ns"], loss["end_ns"]) for loss in report["dropped"] if not loss["count"]
    ]
    missing = unexplained = first = 0
    for last, began_ns, ended_ns in storm.bursts:
        gone = sum(number not in arrived for number in range(first + 1, last + 1))
        is_declared = any(start <= ended_ns and began_ns <= end for start, end in periods)
        missing, unexplained, first = missing + gone, unexplained + gone * (not is_declared), last
    counted = sum(loss["count"] for loss in report["dropped"])
    assert unexplained <= counted <= missing, (report["dropped"], job.stderr)
    # The answers also have what only the store's exact activities lack.
    unseen = sum(
        loss["count"] for loss in report["dropped"] if loss["stage"] not in ("store", "sink:store")
    )
    assert report["activities"] + unseen <= first
    assert periods or report["activities"] + unseen == first
