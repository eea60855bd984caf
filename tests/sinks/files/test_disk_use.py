"""What we may delete, and how much of a disk we may take."""

import os
import shutil
import tempfile
from types import SimpleNamespace

import pytest
from kinestream.sinks.chrome.repair import repair_folder
from kinestream.sinks.files.free_space import FreeSpace, ReserveError
from kinestream.stream.config.reserve import bytes_to_spare

from tests.sinks.files.disk import Disk, ids_in
from tests.support import ROOT, Traces

RELEASED = ROOT / "tests/release/files/window"


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def fill_past_the_quota(folder):
    disk = Disk(folder, roll_seconds=1, keep_mb=0.01)
    for second in range(5):
        disk.write(second, count=500)
    disk.writer.close()


@pytest.mark.parametrize("is_of_the_first_release", [False, True])
def test_retention_leaves_a_users_copies_of_our_files(tmp_path, is_of_the_first_release):
    if is_of_the_first_release:
        shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    else:
        (earlier := Disk(tmp_path)).write(-100)
        earlier.close()
    ours = next(tmp_path.rglob("*.gz"))
    window = ours.parent
    copies = [
        window / ours.name.replace(".pt.", "-KEEP.pt."),
        window / f"mine-{ours.name}",
        tmp_path / "job-mine" / window.name / ours.name,
    ]
    if not is_of_the_first_release:  # only its header can tell these from ours
        copies += [window / ours.name.replace(".pt.", "-2.pt.")]
        copies += [tmp_path / "20200101T000000.000000Z" / ours.name]
    for copy in copies:
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ours, copy)
    fill_past_the_quota(tmp_path)
    assert not ours.exists() and [copy for copy in copies if not copy.exists()] == []


def test_repair_leaves_a_users_copy_of_an_unfinished_file(tmp_path):
    (disk := Disk(tmp_path)).write(0)
    (part,) = tmp_path.rglob("*.part")
    copy = shutil.copy(part, part.with_name(part.name.replace(".pt.", "-KEEP.pt.")))
    before = copy.read_bytes()
    disk.close()
    assert not list(repair_folder(tmp_path, pytest.fail))
    assert copy.read_bytes() == before


def test_agents_that_share_a_folder_stay_within_its_quota_together(tmp_path):
    disks, most = [Disk(tmp_path, host=f"host{n}", keep_mb=0.4) for n in range(4)], 0
    for tick in range(100):
        for disk in disks:
            disk.write(tick / 10, count=300 if tick % 40 else 20_000)
            most = max(most, size_of(tmp_path))
    assert 350_000 < most < 440_000
    for disk in disks:
        disk.writer.close()
    assert {path.name[:5] for path in tmp_path.rglob("*.gz")} == {f"host{n}" for n in range(4)}


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    """A simulated disk of 1 MB, which holds the test's folder."""
    monkeypatch.setattr(
        os,
        "statvfs",
        lambda _: SimpleNamespace(f_frsize=1, f_blocks=10**6, f_bavail=10**6 - size_of(tmp_path)),
    )
    return tmp_path


def test_reserve_is_kept_by_deleting_our_oldest_and_then_by_dropping(small_disk):
    checkpoint, disk = small_disk / "checkpoint", Disk(small_disk / "traces", roll_seconds=1)
    checkpoint.write_bytes(bytes(850_000))
    for second in range(30):
        disk.write(second, count=1000)
        assert size_of(small_disk) < 951_000  # a header may use the reserve
    assert size_of(small_disk) > 930_000 and not disk.ledger.counts()

    checkpoint.write_bytes(bytes(960_000))
    for second in (30, 31, 32):
        disk.write(second, count=1000)
    assert disk.ledger.counts() == {("trace_file", "disk_reserve"): 3000}
    checkpoint.unlink()
    disk.write(33)
    traces = disk.close()
    assert ids_in(traces.files[-1]) == [33_001] and traces.dropped()["disk_reserve"] >= 1000
    assert sum("--reserve-mb" in (text or "") for text in disk.said) == 1


@pytest.mark.parametrize(
    ("size", "reserve_mb", "kept"), [(10**9, None, 5e7), (10**13, None, 10 << 30), (10**9, 7, 7e6)]
)
def test_size_of_the_reserve(monkeypatch, size, reserve_mb, kept):
    disk = SimpleNamespace(f_frsize=1000, f_blocks=size // 1000, f_bavail=size // 1000)
    monkeypatch.setattr(os, "statvfs", lambda _: disk)
    assert bytes_to_spare(0, reserve_mb) == size - kept


def test_job_on_a_disk_with_nothing_to_spare_runs_and_its_loss_is_counted(run):
    script = "import kinestream; kinestream.mark('x'); raise SystemExit(3)"
    job = run(
        script, "--reserve-mb", 10**9, "--observer", "jsonl", "--activities", "instant"
    ).finish()
    assert job.status == 3 and "trace_file disk_reserve" in job.stderr
    crash = Traces(job.folder / "captures")
    assert crash.dropped() == {"disk_reserve": 1} and not crash.of("instant")
    assert not (job.folder / "events.jsonl").exists()


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: path.rename(f"{path}-old")])
def test_writing_goes_on_after_the_folder_is_removed(tmp_path, remove):
    disk = Disk(tmp_path / "traces")
    disk.write(0, count=7)
    remove(tmp_path / "traces")
    disk.write(1, count=2)
    traces = disk.close()
    assert [ids_in(trace) for trace in traces.files] == [[8, 9]]
    assert traces.dropped() == {"deleted": 7} and disk.ledger.counts() == {
        ("trace_file", "deleted"): 7
    }


def test_nothing_is_deleted_for_a_write_to_another_disk(tmp_path):
    space = FreeSpace(tmp_path, reserve_mb=1e12)
    space.deleters.append((asked := []).append)
    for folder, is_ours in (("/dev/shm", False), (tmp_path, True)):
        with tempfile.TemporaryFile(dir=folder) as file, pytest.raises(ReserveError):
            space.make_room(file.fileno(), 1)
        assert bool(asked) == is_ours
