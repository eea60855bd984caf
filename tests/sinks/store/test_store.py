"""What the store keeps, what it gives up first, and what a crash or a full disk leaves of it."""

import fcntl
import json
import os
import random
import shutil
import signal
import sys
import time

import kinestream
import polars
import pyarrow.parquet as pq
import pytest
from kinestream.sinks.files.free_space import FreeSpace
from kinestream.sinks.store.drafts import Drafts
from kinestream.stream.wire.store.writers import writers_in

from tests.activities import SECOND
from tests.stores import START, Job, size_of, sql
from tests.support import ROOT, eventually


def test_what_is_committed_again_and_again_is_there_once_in_few_files(tmp_path):
    job = Job(tmp_path)
    for _ in range(30):
        job.steps(50)
        assert sql(tmp_path, "select count(*) from activities") == [(job.made,)]
    job.steps(1, final=True)
    assert sql(tmp_path, "select sum(activities), sum(steps) from minutes") == [(job.made, 1501)]
    assert sql(tmp_path, "select count(*), count(distinct number) from steps") == [(1501, 1501)]
    gemms = "select sum(count) from digests where answer = 'kernels' and name = 'gemm'"
    assert sql(tmp_path, gemms) == [(9 * 1501,)]
    assert sql(tmp_path, "select max(end_ns - start_ns) <= 65e9 from digests") == [(True,)]
    assert len(list(tmp_path.rglob("*.parquet"))) <= 8
    frame = polars.scan_parquet(tmp_path / "store/activities").filter(kind="kernel").collect()
    assert frame["op"].to_list() == ["aten::mm"] * 9 * 1501


def test_exact_activities_go_first_then_kept_ones_and_last_the_oldest_history(tmp_path):
    def exact_steps():
        names = sql(tmp_path, "select name from activities where name like 'ProfilerStep#%'")
        return sorted(int(name.partition("#")[2]) for (name,) in names)

    job = Job(tmp_path, quota_mb=0.5).steps(200).steps(1, load_ms=900)
    for _ in range(25):
        job.steps(20, kernels=400)
        assert size_of(tmp_path) <= 0.5e6
    assert sql(tmp_path, "select count(*) from steps") == [(700,)]
    ((typical,),) = sql(
        tmp_path,
        "select number from steps join kept using (start_ns) where reason = 'typical_step'",
    )
    left = exact_steps()
    assert {typical, 201, 701} <= set(left) and len([one for one in left if one < 300]) <= 6
    report = kinestream.report(tmp_path, steps=201)
    assert (report["detail"], report["kernels"][0]["count"]) == ("exact", 9)
    assert report["processes"][0]["devices"][0]["idle"][0]["cause"] == "data_loading"
    assert kinestream.report(tmp_path, steps=300)["detail"] == "summaries"

    small = Job(tmp_path, quota_mb=0.2, start=job.now, pid=2)
    for _ in range(30):
        small.now += 600 * SECOND
        small.steps(1, load_ms=900).steps(150)
        assert size_of(tmp_path) <= 0.2e6
    assert not sql(tmp_path, f"select * from steps where start_ns < {job.now}")
    assert sql(tmp_path, "select max(number) from steps") == [(small.number - 2,)]


def test_agents_share_the_quota_and_delete_nothing_of_the_users(tmp_path):
    jobs = [Job(tmp_path, quota_mb=0.6, pid=pid).steps(20, kernels=400) for pid in range(1, 5)]
    ours = min((tmp_path / "store/activities").iterdir())
    stem = "20200101T000000Z-20200101T000001Z"
    mine = [
        shutil.copy(ours, ours.with_name(f"{ours.stem}-KEEP.parquet")),
        shutil.copy(ours, ours.with_name(f"{stem}-0123456789ab-1.parquet")),
        shutil.copy(ours, tmp_path / "store" / ours.name),
    ]
    (notes := ours.with_name(f"{stem}-0123456789ab-2.parquet")).write_text("mine")
    theirs = sum(path.stat().st_size for path in mine)
    for job in jobs * 6:
        job.steps(20, kernels=400)
        assert size_of(tmp_path) - theirs < 0.75e6
    assert not ours.exists() and all(path.exists() for path in (*mine, notes))
    assert [len(one["steps"]) for one in kinestream.report(tmp_path)["processes"]] == [139] * 4


def test_the_reserve_takes_exact_activities_only_and_what_is_refused_is_counted(
    tmp_path, monkeypatch
):
    job = Job(tmp_path, space=(space := FreeSpace(tmp_path, 0)))
    space.deleters.append(job.writer.retention.free)
    job.steps(200, kernels=100).steps(200, kernels=100)
    before = job.made
    with monkeypatch.context() as patch:
        patch.setattr("kinestream.sinks.files.free_space.bytes_to_spare", lambda *_: -1e9)
        job.steps(100)
        assert sql(tmp_path, "select count(*) from steps") == [(399,)]
    assert job.ledger.counts() == {("store", "disk_reserve"): (lost := job.made - before)}
    job.steps(100, final=True)
    assert sql(tmp_path, "select count(*) from steps") == [(600,)]
    assert sql(tmp_path, "select count(*) < 4000 from activities") == [(True,)]
    report = kinestream.report(tmp_path)
    assert report["dropped"] == [{"stage": "store", "reason": "disk_reserve", "count": lost}]
    assert (report["activities"], report["detail"]) == (job.made, "summaries")


def test_writing_goes_on_after_the_folder_is_removed(tmp_path):
    job = Job(tmp_path).steps(100, kernels=400, commit=False)
    shutil.rmtree(tmp_path / "store")
    job.steps(10).steps(10, final=True)
    ((kept,),) = sql(tmp_path, "select count(*) from activities")
    assert kept + sum(job.ledger.counts().values()) == job.made and kept
    assert len(kinestream.report(tmp_path)["processes"][0]["steps"]) == 120


KILLED = """
import os, pathlib, sys
from tests.stores import Job, START
import pyarrow.parquet

for line in sys.stdin:
    number = int(line)
    if not (child := os.fork()):
        job = Job(pathlib.Path("."), quota_mb=3, start=START + number * 10**11, pid=number)
        while True:
            job.steps(5, kernels=300).steps(1, load_ms=600)
            os.write(1, f"{os.getpid()} {job.number}\\n".encode())  # no kill splits one write
    os.waitpid(child, 0)
    print("killed", flush=True)
"""


def test_fifty_kills_in_mid_write_leave_every_file_whole_and_nothing_twice(start, tmp_path):
    writers, chance, committed = (
        start(sys.executable, "-c", KILLED, PYTHONPATH=ROOT),
        random.Random(1),
        {},
    )
    for number in range(1, 51):
        writers.tell(str(number))
        pid, committed[number] = map(int, writers.line().split())
        time.sleep(chance.uniform(0, 0.06))  # not a wait: it is the moment of the kill
        os.kill(pid, signal.SIGKILL)
        while (line := writers.line()) != "killed":
            committed[number] = int(line.split()[1])
    for table in ("activities", "steps", "minutes", "digests", "processes"):
        assert not sql(tmp_path, f"from {table} except all select distinct * from {table}")
    found = dict(
        sql(
            tmp_path,
            "select pid, max(number) from steps join processes using (process) group by pid",
        )
    )
    assert all(found[pid] >= steps - 2 for pid, steps in committed.items())
    report = kinestream.report(tmp_path)
    assert [loss["reason"] for loss in report["dropped"]] == ["unfinished_run"]
    assert [run["unfinished"] for run in report["runs"]] == [True] * 50
    for draft in (tmp_path / "store/.drafts").iterdir():
        os.utime(draft, (0, 0))
    Job(tmp_path).steps(1)
    assert not list((tmp_path / "store/.drafts").iterdir())


def test_damaged_file_is_skipped_by_name_and_period_and_a_newer_one_refused(tmp_path, kinestream):
    job = Job(tmp_path).steps(100)
    job.now += 600 * SECOND
    job.steps(2).steps(100, final=True)
    first = min((tmp_path / "store/steps").iterdir())
    first.write_bytes(first.read_bytes()[:-9])
    for path in (tmp_path / "store/processes").iterdir():
        path.write_bytes(b"")
    said = kinestream("report", ".", "--json", TZ="UTC").succeeds()
    said.says(f"skipped \\S*{first.name}, which held steps from 2024-12-25 02:59:55 to 03:1")
    report = json.loads(said.stdout)
    assert report["activities"] == job.made and report["dropped"][0]["reason"] == "damaged_file"
    assert report["processes"][0]["steps"][0]["start_ns"] > START + 600 * SECOND
    assert report["processes"][0]["step_times"]["count"] > len(report["processes"][0]["steps"])

    newer = max((tmp_path / "store/minutes").iterdir())
    table = pq.read_table(newer)
    pq.write_table(table.replace_schema_metadata({"kinestream": '{"format": 2}'}), newer)
    for command in ("report", "view"):
        refused = kinestream(command, ".").finish()
        assert refused.status == 1 and f"{newer.name} is in store format 2" in refused.stderr


@pytest.mark.parametrize(
    ("options", "forms"),
    [
        ((), {"chrome", "store"}),
        (("--files", "store"), {"store"}),
        (("--files", "Chrome"), {"chrome"}),
        (("--files", "store", "--no-trace"), set()),
    ],
)
def test_files_picks_the_forms_and_each_activity_counts_once(run, options, forms):
    job = run("import kinestream\nwith kinestream.span('a'): pass", *options, KINESTREAM_FILES="")
    folder = job.succeeds().folder
    suffixes = {path.suffix for path in folder.rglob("*") if path.is_file()}
    assert suffixes == {{"chrome": ".gz", "store": ".parquet"}[form] for form in forms}
    if forms:
        report = kinestream.report(folder)
        job.says(f"kinestream: {report['activities']} activities")
        assert report["runs"][0]["command"] == f"{sys.executable} job.py"


def test_bad_choice_of_files_is_refused(run):
    job = run("print('ran')", "--files", "parquet").finish()
    assert (job.status, job.stdout) == (2, "") and "is not chrome, store or" in job.stderr


def test_killed_agent_has_stored_all_but_its_last_seconds(kinestream, tmp_path):
    agent = kinestream("demo", "--simulated", "--files", "store")
    eventually(lambda: list(agent.folder.glob("store/processes/*")))
    agent.kill()
    ((activities, steps),) = sql(
        agent.folder, "select (select count(*) from activities), count(*) from steps"
    )
    assert activities > 150 * steps > 150 * 4 * 8  # eight steps on each of the demo's ranks


def test_an_agent_that_is_about_to_lock_its_mark_is_not_taken_for_dead(tmp_path, monkeypatch):
    def flock(file, operation):
        if operation == fcntl.LOCK_EX:
            seen.extend(writers_in(tmp_path).values())
        real_flock(file, operation)

    seen, real_flock, drafts = [], fcntl.flock, Drafts(tmp_path, None)
    monkeypatch.setattr(fcntl, "flock", flock)
    drafts.mark_as_writing()
    assert [writer.is_alive for writer in (*seen, *writers_in(tmp_path).values())] == [True]
    drafts.mark_as_finished()
    assert not list(tmp_path.glob(".writers/*"))
