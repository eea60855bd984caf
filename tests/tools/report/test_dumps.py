"""`report` on the dumps of PyTorch's Flight Recorder."""

import contextlib
import gzip
import json
import os
import pickle
import shutil
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kinestream.stream.model.errors import KinestreamError
from kinestream.tools.dumps import dumps_among, summarise_dumps

from tests.stuck_jobs import StuckJob
from tests.support import shared
from tests.traces import Trace

SPELLINGS = {
    "nccl_trace_rank_{}": pickle.dumps,
    "node7_rank{}_1712345.pkl": lambda dump: pickle.dumps(dump, 2),
    "{}.json": lambda dump: json.dumps(dump, sort_keys=True).encode(),
    "trace_{}.json": lambda dump: json.dumps(dump, indent=2).encode("utf-16"),
    "dump_{}.json.gz": lambda dump: gzip.compress(json.dumps(dump).encode("utf-8-sig")),
    "rank_{}/dump": pickle.dumps,
}


def write_dumps(folder, name="dump_{}", encode=pickle.dumps, stuck=5):
    job = StuckJob(2, 2, 2, lead=3)
    if stuck is not None:
        del job.programs[stuck][job.place(stuck, 0.3) :]
    for rank, dump in job.dumps().items():
        (path := folder / name.format(rank)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(dump))
    return folder


def culprits_in(report):
    return [own["details"]["culprits"] for own in report["incidents"] if own["type"] == "hang"]


@pytest.mark.parametrize("name", ["hang_gpu_error_2nd", "hang_lock_gil_1st"])
def test_published_hangs_give_their_two_ranks(cli, report_on, name):
    assert culprits_in(report_on(folder := shared(f"truth/{name}"))) == [[9, 14]]
    assert cli("report", folder).succeeds().stdout.endswith("; ranks 9 and 14 never came\n")


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_read(report_on, tmp_path, name):
    assert culprits_in(report_on(write_dumps(tmp_path / "dumps", name, SPELLINGS[name]))) == [[5]]


def test_an_archive_two_hangs_and_traces_beside_them(report_on, tmp_path):
    folder = write_dumps(tmp_path / "all" / "first")
    assert culprits_in(report_on(shutil.make_archive(tmp_path / "a", "gztar", folder))) == [[5]]
    write_dumps(tmp_path / "all" / "second", stuck=2)
    trace = Trace(1)
    trace.add("cpu_op", "aten::mm", 10, 10)
    trace.write(tmp_path / "all" / "trace.json")
    report = report_on(tmp_path / "all")
    assert sorted(culprits_in(report)) == [[2], [5]] and report["activities"] == 1


def test_a_missing_dump_is_blamed_only_if_nothing_else_is_wrong(cli, report_on, tmp_path):
    (write_dumps(tmp_path / "dead") / "dump_5").unlink()
    assert "rank 5 never came, and has left no dump" in cli("report", "dead").stdout
    cut = write_dumps(tmp_path / "cut") / "dump_0"
    cut.write_bytes(cut.read_bytes()[:900])
    assert culprits_in(report_on("cut")) == [[5]]
    assert "cannot read the dump cut/dump_0" in cli("report", "cut").stderr
    assert culprits_in(report_on("cut/dump_4")) == [[]]
    assert "show no hang" in cli("report", write_dumps(tmp_path / "fine", stuck=None)).stderr


def test_a_pickle_cannot_run_code(cli, tmp_path):
    class Harm:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "harm"),)

    (tmp_path / "dump_0").write_bytes(pickle.dumps({"pg_config": {}, "entries": [Harm()]}))
    refused = cli("report", "dump_0")
    assert refused.status == 1 and "loading could run code" in refused.stderr
    assert not (tmp_path / "harm").exists()


def test_dumps_that_pytorch_writes_give_the_verdict_of_the_live_job(start, report_on, tmp_path):
    script = """if True:
        import os, torch, torch.distributed as dist, torch._C._distributed_c10d as c10d
        def main(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/meet", rank=rank, world_size=3)
            others = dist.new_group()
            for _ in range(3):
                dist.all_reduce(torch.ones(4))
            gathered = list(torch.ones(3, 4))
            if rank == 1:
                dist.all_gather(gathered, torch.ones(4), async_op=True)
            else:
                dist.all_reduce(torch.ones(4), async_op=True)
            for name, dump in (("json", c10d._dump_fr_trace_json), ("pickle", c10d._dump_fr_trace)):
                os.makedirs(name, exist_ok=True)
                with open(f"{name}/rank_{rank}", "wb") as file:
                    file.write(dump())
            dist.barrier(others)
            os._exit(0)
        torch.multiprocessing.start_processes(main, nprocs=3, start_method="fork")
    """
    start(sys.executable, "-c", script, GLOO_SOCKET_IFNAME="lo").finish()
    for folder in ("json", "pickle"):
        (hang,) = report_on(tmp_path / folder)["incidents"]
        assert hang["text"] == "hung: rank 1 is in all_gather, while 0 and 2 are in all_reduce #4"


@given(st.sampled_from([pickle.dumps, SPELLINGS["{}.json"]]), st.data())
def test_a_damaged_dump_gives_a_verdict_or_a_refusal(tmp_path_factory, encode, data):
    job, folder = StuckJob(2, 1, 2), tmp_path_factory.mktemp("damaged")
    del job.programs[1][3:]
    for rank, dump in job.dumps().items():
        content = bytearray(encode(dump))
        for at in data.draw(st.lists(st.integers(0, len(content) - 1), max_size=2)):
            content[at] = data.draw(st.sampled_from(b"09-[]{}.\x00\x94h"))
        (folder / f"dump_{rank}").write_bytes(content)
    with contextlib.suppress(KinestreamError):
        if paths := dumps_among(folder.iterdir()):
            assert all(own.type == "hang" for own in summarise_dumps(paths).incidents)


def verdict_after(change, tmp_path, report_on, job):
    for rank, dump in job.dumps().items():
        change(dump)
        (tmp_path / f"dump_{rank}").write_bytes(pickle.dumps(dump))
    return culprits_in(report_on(*tmp_path.glob("dump_*")))


def test_gloos_calls_that_have_timed_out_are_not_taken_for_done(report_on, tmp_path):
    def retire(dump):
        for entry in dump["entries"]:
            entry |= {"retired": True, "state": "scheduled"}
            entry["profiling_name"] = entry["profiling_name"].replace("nccl", "gloo")

    job = StuckJob(1, 3, 1)
    del job.programs[1][9:]
    assert verdict_after(retire, tmp_path, report_on, job) == [[1]]


@pytest.mark.parametrize("only_active", [False, True])
def test_the_members_of_a_batch_end_with_the_entry_that_closes_it(report_on, tmp_path, only_active):
    def in_batches(dump):
        entries = []
        for entry in dump["entries"]:
            is_sent = " " in entry["profiling_name"]
            entries += [entry | {"state": "scheduled"}] * is_sent
            entries.append(entry | {"profiling_name": "nccl:coalesced"} if is_sent else entry)
            if is_sent and entry["state"] == "completed":
                dump["pg_status"]["0"]["last_completed_collective"] = entry["p2p_seq_id"]
        numbered = [entry | {"record_id": at} for at, entry in enumerate(entries)][3:]
        dump["entries"] = [
            own for own in numbered if not only_active or own["state"] != "completed"
        ]

    job = StuckJob(4, 1, 1)
    del job.programs[2][job.place(2, 0.3) :]
    assert verdict_after(in_batches, tmp_path, report_on, job) == [[2]]


def test_a_count_of_collectives_that_rises_with_sends_is_not_compared(report_on, tmp_path):
    def count_all(dump):
        for at, entry in enumerate(dump["entries"]):
            entry |= {"record_id": at, "collective_seq_id": at + 1}

    job = StuckJob(4, 1, 1)
    del job.programs[1][job.place(1, 0.99) :]
    assert verdict_after(count_all, tmp_path, report_on, job) == [[1]]
