"""The store that the release wrote is read whole. DuckDB says what is in it."""

import json
import shutil
from collections import Counter
from pathlib import Path

import duckdb
import kinestream as api
import pytest

from tests.support import Traces

STORE = Path(__file__).with_name("files") / "store"


def stored(columns, table, rest=""):
    return duckdb.sql(f"SELECT {columns} FROM '{STORE}/{table}/*.parquet' {rest}").fetchall()


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORE, tmp_path / "kinestream-traces" / "store").parent


def assert_has_all_answers(report):
    ranks = [one for one in report["processes"] if not one["helper"]]
    assert {one["rank"] for one in ranks} == {0, 1, 2} and report["simulated"]
    steps = [
        (one["rank"], step["number"], step["duration_ns"]) for one in ranks for step in one["steps"]
    ]
    assert sorted(steps) == sorted(stored("rank, number, duration_ns", "steps"))
    kernels = stored(
        "name, sum(count), sum(total_ns)", "digests", "WHERE answer = 'kernels' GROUP BY 1"
    )
    assert {(one["name"], one["count"], one["total_ns"]) for one in report["kernels"]} == {*kernels}
    told = Counter((one["type"], one["start_ns"], one["text"]) for one in report["incidents"])
    assert told == Counter(stored("type, start_ns, text", "incidents"))
    assert {one["type"] for one in report["incidents"]} >= {"slow_step", "hang", "straggler"}
    assert [(one["stage"], one["reason"]) for one in report["dropped"]] == [("agent", "died")]
    assert [one["rank"] for job in report["jobs"] for one in job["stragglers"]] == [1]
    (straggler,) = (one for one in ranks if one["rank"] == 1)
    assert straggler["devices"][0]["lines"][0]["function"] == "augment"


def test_report_has_every_step_kernel_incident_and_loss(kinestream, folder):
    assert_has_all_answers(json.loads(kinestream("report", folder, "--json").succeeds().stdout))


def test_every_activity_is_read_and_exported(kinestream, folder, tmp_path):
    expected = Counter(stored("name, start_ns, start_ns + duration_ns", "activities"))
    read = [one for batch in api.read(folder) for one in batch]
    assert Counter((one.name, one.start_ns, one.end_ns) for one in read) == expected
    assert any("read_shard" in str(one.metadata.get("Python stack")) for one in read)

    kinestream("export", folder, "-o", "exported").succeeds()
    kernels = Traces(tmp_path / "exported").of("kernel")
    assert Counter(
        (one["name"], one["start_ns"], one["args"].get("Op name", "")) for one in kernels
    ) == Counter(stored("name, start_ns, op", "activities", "WHERE kind = 'kernel'"))


def test_a_new_agent_adds_to_it_and_leaves_it_whole(run, folder):
    run("import kinestream; kinestream.mark('later')").succeeds()
    assert "later" in {one.name for batch in api.read(folder) for one in batch}
    assert_has_all_answers(api.report(folder, run=1))
