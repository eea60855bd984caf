"""A store says what it lacks, and gives up its oldest runs whole."""

import errno
import shutil

import kinestream
import pytest
from kinestream.sinks.files.free_space import FreeSpace
from kinestream.sources.store.recording import StoreRecording
from kinestream.sources.store.store import Store
from kinestream.tools.recovery import _in_first_commit

from tests.activities import SECOND
from tests.stores import START, Job, size_of, sql


def reasons(folder, **selection):
    return [loss["reason"] for loss in kinestream.report(folder, **selection)["dropped"]]


def die(job):
    """As the kernel would, for an agent that is killed."""
    _, mark = job.writer._drafts._mark
    mark.close()


@pytest.fixture
def full_disk(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    return lambda: monkeypatch.setattr("os.pwrite", refuse)


def job_with_every_table(folder):
    job = Job(folder).steps(100).steps(1, load_ms=900).steps(10)
    job.lose("collector", "backlog_full", 5)
    return job.steps(10, final=True)


def test_whole_store_lacks_nothing(tmp_path):
    job_with_every_table(tmp_path)
    assert reasons(tmp_path) == ["backlog_full"]
    assert not kinestream.report(tmp_path)["runs"][0]["unfinished"]


@pytest.mark.parametrize("table", ["digests", "steps", "minutes", "incidents", "losses"])
def test_missing_table_is_declared_and_the_activities_stand_in_for_digests(tmp_path, table):
    job = job_with_every_table(tmp_path)
    shutil.rmtree(tmp_path / "store" / table)
    report = kinestream.report(tmp_path)
    (loss,) = [loss for loss in report["dropped"] if not loss["count"]]
    assert loss["reason"] == f"{table}_missing"
    assert START <= loss["start_ns"] < loss["end_ns"] <= job.now
    assert report["activities"] == job.made


@pytest.mark.parametrize(("steps", "is_passed_over"), [(30, True), (300, False)])
def test_trace_files_stand_in_for_a_first_commit_but_never_for_a_history(
    tmp_path, steps, is_passed_over
):
    Job(tmp_path).steps(steps)
    written = StoreRecording(Store([tmp_path / "store"], pytest.fail))
    (stored,) = written.stored
    assert _in_first_commit(written, [stored]) == [stored.id] * is_passed_over


def test_store_with_neither_digests_nor_activities_is_not_exact(tmp_path):
    job_with_every_table(tmp_path)
    for table in ("digests", "activities"):
        shutil.rmtree(tmp_path / "store" / table)
    assert kinestream.report(tmp_path)["detail"] == "summaries"
    assert "digests_missing" in reasons(tmp_path)


def test_one_missing_file_concerns_only_its_time(tmp_path):
    job = Job(tmp_path, quota_mb=5)
    for _ in range(12):
        job.steps(600, kernels=1)
    job.steps(1, final=True)
    assert not reasons(tmp_path)
    sorted((tmp_path / "store/steps").iterdir())[1].unlink()
    assert reasons(tmp_path) == ["steps_missing"]
    assert not reasons(tmp_path, end=START + 100 * SECOND)


def test_run_whose_processes_file_is_gone_is_still_listed(tmp_path):
    first = Job(tmp_path).steps(50, final=True)
    (gone,) = (tmp_path / "store/processes").iterdir()
    second = Job(tmp_path, start=first.now + 100 * SECOND, pid=2).steps(50, final=True)
    gone.unlink()
    report = kinestream.report(tmp_path)
    assert report["activities"] == first.made + second.made
    assert [run["unfinished"] for run in report["runs"]] == [True, False]


def test_run_is_unfinished_while_recorded_and_a_loss_only_once_its_agent_is_dead(tmp_path):
    job = Job(tmp_path).steps(100)
    report = kinestream.report(tmp_path)
    assert "Run 1 is unfinished: it is still being recorded" in str(report)
    assert not report["dropped"]
    die(job)
    assert "Run 1 is unfinished: no ending was recorded" in str(kinestream.report(tmp_path))
    assert reasons(tmp_path) == ["unfinished_run"]
    assert not reasons(tmp_path, steps=range(1, 50))
    assert [loss.reason for loss in list(kinestream.read(tmp_path))[-1].losses] == [
        "unfinished_run"
    ]


def test_agent_that_finishes_after_its_files_were_listed_is_not_taken_for_dead(tmp_path):
    job = Job(tmp_path).steps(100)
    folder = tmp_path / "store"
    (folder / "processes").rename(tmp_path / "held")  # as in the middle of its first commit
    store = Store([folder], pytest.fail)
    assert not store.processes()
    (tmp_path / "held").rename(folder / "processes")
    job.steps(1, final=True)
    assert not store.processes()
    store.refresh()
    assert [stored.has_ended for stored in store.processes()] == [True]


def test_run_of_which_nothing_could_be_written_is_listed_as_unfinished(tmp_path, full_disk):
    Job(tmp_path).steps(50, final=True)
    full_disk()
    job = Job(tmp_path, pid=2).steps(50, final=True)
    job.writer.commit(is_last=True)
    die(job)
    report = kinestream.report(tmp_path)
    assert [run["unfinished"] for run in report["runs"]] == [False, True]
    assert reasons(tmp_path, run="last") == ["unfinished_run"]
    assert not reasons(tmp_path, run=1)


def test_incidents_and_the_ending_may_use_the_reserve(tmp_path, monkeypatch):
    job = Job(tmp_path, space=FreeSpace(tmp_path, 0)).steps(100)
    monkeypatch.setattr("kinestream.sinks.files.free_space.bytes_to_spare", lambda *_: -1e9)
    job.steps(1, load_ms=900).steps(100, final=True).writer.commit(is_last=True)
    report = kinestream.report(tmp_path)
    assert [incident["type"] for incident in report["incidents"]] == ["slow_step"]
    assert {"disk_reserve", "steps_lost", "digests_lost"} <= set(reasons(tmp_path))
    assert (report["end_ns"], report["runs"][0]["unfinished"]) == (job.now, False)


def test_oldest_runs_go_whole_before_any_step_of_a_newer_one(tmp_path):
    for pid in range(1, 15):
        job = Job(tmp_path, quota_mb=0.1, start=START + pid * 20 * SECOND, pid=pid)
        job.steps(50).steps(1, load_ms=900).steps(49, final=True)
        assert size_of(tmp_path) <= 0.1e6
    report = kinestream.report(tmp_path)
    pids = [process["pid"] for process in report["processes"]]
    assert 1 < len(pids) < 14 and pids == list(range(15 - len(pids), 15))
    assert [len(process["steps"]) for process in report["processes"]] == [100] * len(pids)
    assert len(report["incidents"]) == len(pids) and not report["dropped"]


@pytest.mark.parametrize("is_told_late", [False, True])
def test_file_that_cannot_be_thinned_keeps_its_incident(
    tmp_path, monkeypatch, full_disk, is_told_late
):
    """Told late, the incident is in no file of the store when the disk is full."""
    job = Job(tmp_path).steps(200, kernels=100).steps(1, load_ms=900).steps(20, kernels=2000)
    job.steps(200, kernels=100).steps(200, kernels=100)
    if is_told_late:
        shutil.rmtree(tmp_path / "store/kept")
    before, slow_step = size_of(tmp_path), "from activities where name = 'ProfilerStep#201'"
    full_disk()
    job.writer.retention.free(1e9)
    assert len(sql(tmp_path, slow_step)) == 1 and size_of(tmp_path) < before
    monkeypatch.undo()
    job.writer.retention.free(1e9)
    assert len(sql(tmp_path, slow_step)) == 1
    assert sql(tmp_path, "select count(*) < 2000 from activities") == [(True,)]
