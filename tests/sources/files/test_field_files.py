"""Trace files as people have them: merged, broken, archived, or from another producer."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import kinestream as api
import pytest
from kinestream.sources.files import workers
from kinestream.stream.model.errors import KinestreamError

from tests.support import shared
from tests.traces import Trace, diff


def two_kernels(first=100, gap=20):
    trace = Trace().launch("aten::mm", "gemm", first, 50)
    return trace.launch("aten::relu", "relu", first + 50 + gap, 10)


def times(report, table="kernels"):
    return {one["name"]: one["total_ns"] // 1000 for one in report[table]}


def splits(report):
    own = (device["split_ns"] for one in report["processes"] for device in one["devices"])
    return [(split["busy"] // 1000, split["idle"] // 1000) for split in own]


def test_several_cycles_of_one_rank_all_count_and_the_time_between_them_does_not(tmp_path):
    two_kernels().write(tmp_path / "w.1.pt.trace.json")
    two_kernels(10**7, gap=140).write(tmp_path / "w.2.pt.trace.json")
    report = api.report(tmp_path)
    assert splits(report) == [(60, 20), (60, 140)] and len(report["runs"]) == 1
    assert "cycle 1, GPU 0   80.0 us  75.0%" in str(report)
    assert "cycle 2, GPU 0  200.0 us  30.0%" in str(report)
    assert diff(tmp_path, tmp_path / "w.1.pt.trace.json")["verdict"] == "pass"


def test_impossible_times_are_named_and_left_out_of_the_sums(tmp_path, capfd):
    trace = two_kernels(first=1.7e15)
    trace.add("kernel", "untimed", 0, 0, pid=0, tid=7, device=0, stream=7)
    trace.launch("aten::mm", "endless", 1.7e15 + 200, 4_294_967_296)
    for at in range(5):
        trace.launch("aten::mm", "gemm", 1.7e15 + 300 + 10 * at, 10)
    report = api.report(trace.write(tmp_path / "t.json"))
    assert times(report) == {"gemm": 100, "relu": 10} and splits(report) == [(110, 240)]
    assert {one["reason"]: one["count"] for one in report["dropped"]} == {
        "no_valid_time": 1,
        "impossible_duration": 1,
    }
    said = capfd.readouterr().err
    assert "untimed" in said and "endless (4,295.0 s)" in said


def test_kinetos_invalid_json_is_read_with_a_warning_that_has_the_line(tmp_path, capfd):
    trace = two_kernels().add("user_annotation", "A", 1, 1).add("user_annotation", "B", 3, 1)
    trace.add("gpu_memcpy", "Memcpy HtoD", 300, 0, pid=0, tid=7, bytes=4, rate="RATE")
    text = json.dumps({"traceEvents": trace.events}, indent=0)
    for sound, broken in (('"A"', r'"C:\work\m.py"'), ('"B"', '"load "x" now"'), ('"RATE"', "inf")):
        text = text.replace(sound, broken)
    (tmp_path / "t.json").write_text(text)
    report = api.report(tmp_path / "t.json")
    assert report["activities"] == len(trace.events) and times(report) == {"gemm": 50, "relu": 10}
    assert {one["name"] for one in report["spans"]} == {r"C:\work\m.py", 'load "x" now'}
    line = text[: text.rindex("{", 0, text.index("C:"))].count("\n") + 1
    assert f"3 × invalid JSON, the first at line {line}" in capfd.readouterr().err


def zipped(data):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("notes.txt", "hello")
        archive.writestr("../run/t.json", data)
    return packed.getvalue()


def tarred(data):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo("run/t.json.gz")
        member.size = len(data := gzip.compress(data))
        archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def zstd(data):
    import pyarrow

    return pyarrow.compress(data, "zstd", asbytes=True)


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [
        *(("json.zst", zstd), ("json.xz", lzma.compress), ("json.bz2", bz2.compress)),
        *(("zip", zipped), ("tar.gz", tarred)),
    ],
)
def test_an_archive_is_read_also_in_a_folder_and_nothing_is_unpacked(tmp_path, suffix, pack):
    data = json.dumps({"traceEvents": two_kernels().events}).encode()
    (path := tmp_path / f"t.{suffix}").write_bytes(pack(data))
    assert times(api.report(path)) == times(api.report(tmp_path)) == {"gemm": 50, "relu": 10}
    assert [*tmp_path.iterdir()] == [path]
    path.write_bytes(pack(data)[:30])
    with pytest.raises(KinestreamError):
        api.report(path)


@pytest.mark.parametrize(
    ("name", "words"),
    [("a.xplane.pb", "XPlane"), ("a.nsys-rep", "Nsight Systems"), ("a.pftrace", "traceconv json")],
)
def test_another_format_is_refused_by_name(tmp_path, name, words):
    (tmp_path / name).write_bytes(b"\x0a\x03\xff\x00\x01")
    with pytest.raises(KinestreamError, match=words):
        api.report(tmp_path / name)


def test_a_report_in_an_ascii_locale_shows_a_name_with_an_accent(kinestream, tmp_path):
    Trace().launch("aten::mm", "café", 100, 50).write(tmp_path / "t.json")
    locale = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    assert "caf\\xe9" in kinestream("report", "t.json", **locale).succeeds().stdout


def test_python_frames_with_no_pid_are_on_no_gpu(tmp_path):
    trace = two_kernels().add("python_function", "a.py(1): work", 90, 100, pid=0, tid=0)
    batches = api.read(trace.write(tmp_path / "t.json"))
    (frame,) = [one for batch in batches for one in batch if one.category == "python_function"]
    assert (frame.device, frame.pid) == (None, 100)


def test_ranks_merged_into_one_file_keep_their_own_links_or_have_none(tmp_path, capfd):
    events, untagged = [], []
    for rank, (op, length) in enumerate((("aten::mm", 100), ("aten::relu", 10))):
        own = Trace(pid=100 + rank).launch(op, "kernel", 100, length).events
        events += [one | {"pid": f"[TP0{rank}] {one['pid']}"} for one in own]
        untagged += own
    (tmp_path / "t.json").write_text(json.dumps({"traceEvents": events}))
    report = api.report(tmp_path / "t.json")
    assert [(one["rank"], one["pid"]) for one in report["processes"]] == [(0, 100), (1, 101)]
    assert times(report, "ops") == {"aten::mm": 100, "aten::relu": 10}
    (tmp_path / "t.json").write_text(json.dumps({"traceEvents": untagged}))
    assert times(api.report(tmp_path / "t.json"), "ops") == {"": 110}
    assert "whose ids clash" in capfd.readouterr().err


def test_files_that_are_read_in_parallel_give_what_they_give_in_turn(tmp_path, monkeypatch, capfd):
    def read():
        report = api.report(tmp_path)
        return times(report, "ops"), splits(report), capfd.readouterr().err

    for rank in range(3):
        header = {"distributedInfo": {"rank": rank, "world_size": 3}}
        two_kernels(gap=20 + rank).write(tmp_path / f"{rank}.json", **header)
    (tmp_path / "1.pt.trace.json").write_text("no trace")
    in_turn, started, start = read(), [], workers._Worker
    monkeypatch.setattr(workers, "_BYTES_FOR_A_WORKER", 1)
    monkeypatch.setattr(workers.os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(workers, "_Worker", lambda *own: started.append(1) or start(*own))
    assert read() == in_turn and len(started) == 2
    assert in_turn[1] == [(60, 20), (60, 21), (60, 22)] and "skipped" in in_turn[2]


def xla(path, length):
    def named(what, name, pid, **more):
        return {"ph": "M", "name": f"{what}_name", "pid": pid, "args": {"name": name}, **more}

    events = [
        named("process", "/device:GPU:0", 1),
        named("thread", "Stream #13(Compute)", 1, tid=13),
    ]
    events.append(named("thread", "XLA Modules", 1, tid=99))
    for at in range(0, 6000, 2000):
        for name, tid in (("fusion", 13), ("jit_step", 99)):
            events.append({"ph": "X", "pid": 1, "tid": tid, "ts": at, "dur": length, "name": name})
    path.write_text(json.dumps({"traceEvents": [*events, {}]}))
    return path


def test_xlas_kernels_are_gpu_work_and_the_gate_sees_them(tmp_path):
    before, after = xla(tmp_path / "a.json", 100), xla(tmp_path / "b.json", 1000)
    report = api.report(before)
    assert times(report) == {"fusion": 300} and not report["dropped"]
    assert diff(before, after)["exceeded"] == ["period", "gpu"]


def test_the_shared_cases_give_their_right_values():
    def report(name):
        return api.report(shared(f"cases/{name}"))

    assert times(report("merged_ranks.json"), "ops") == {"aten::mm": 100, "aten::relu": 10}
    assert splits(report("two_cycles")) == [(150, 50), (20, 90)]
    assert splits(report("zero_start.json")) == [(60, 70)]
    assert times(report("overlong_kernel.json")) == {"gemm_kernel": 500}
    assert report("kineto_invalid.json")["activities"] == 6
    assert diff(shared("cases/xla_before.json"), shared("cases/xla_after.json"))["exceeded"]
    split = report("expert_parallel.json")["processes"][0]["devices"][0]["split_ns"]
    parts = "communication", "exposed_communication", "compute"
    assert [split[part] // 2000 for part in parts] == [55, 40, 60]
