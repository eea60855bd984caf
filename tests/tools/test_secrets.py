"""Secrets on the command line and in a span's metadata stay out of all that others may see."""

import gzip
import json
import re
import shutil
import sys

import duckdb
import kinestream as api
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from kinestream.stream.model.batch import Batch
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import NO_ROWS
from kinestream.stream.wire.nats.envelopes import decode_message, encode_entries, encode_message

from tests.support import ROOT, Traces, eventually

SECRET = "hunter2"
ARGUMENTS = ["--hf-token", SECRET, "--db", f"postgres://u:{SECRET}@host", "--max-tokens", "512"]
OLD_COMMAND = " ".join(["python", "job.py", *ARGUMENTS])
KEPT = "job.py --hf-token REDACTED --db postgres://u:REDACTED@host --max-tokens 512"


def contents(folder):
    """Of all its files, unpacked."""
    found = []
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        if path.suffix == ".parquet":
            found.append(str(pq.read_table(path).to_pylist()))
        else:
            data = path.read_bytes()
            found.append((gzip.decompress(data) if path.suffix == ".gz" else data).decode())
    return "\n".join(found)


def test_no_file_and_no_report_has_the_commands_secrets(kinestream, tmp_path):
    script = "import kinestream, sys; kinestream.mark('m'); print(*sys.argv); sys.exit(3)"
    (tmp_path / "job.py").write_text(script)
    # A title, as setproctitle gives one, is the process's name too.
    title = f"worker --password a/{SECRET}"
    both = "bash", "-c", f'"$@"; {sys.executable} job.py {" ".join(ARGUMENTS)}', "-"
    titled = "bash", "-c", f'exec -a "$0" {sys.executable} -c "{script}"', title
    job = kinestream("run", "--observer", "jsonl", "--", *both, *titled).finish()
    assert job.status == 3 and " ".join(ARGUMENTS) in job.stdout
    written = contents(job.folder)
    assert SECRET not in written + job.stderr and "worker --password REDACTED" in written
    stored = duckdb.sql(f"SELECT command FROM '{job.folder}/store/processes/*.parquet'").fetchall()
    assert (f"{sys.executable} {KEPT}",) in stored
    for files in (job.traces().files, Traces(job.folder / "captures").files):
        assert f"{sys.executable} {KEPT}" in [trace["kinestream"]["command"] for trace in files]


def test_an_old_store_is_redacted_when_it_is_shown_or_exported(cli, tmp_path):
    store = shutil.copytree(ROOT / "tests/release/files/store", tmp_path / "old/store")
    for path in (store / "processes").iterdir():
        table = pq.read_table(path)
        at = table.schema.get_field_index("command")
        commands = pa.array([OLD_COMMAND] * len(table), table.schema.field(at).type)
        changed = table.set_column(at, table.schema.field(at), commands)
        with pq.ParquetWriter(path.with_suffix(".new"), table.schema) as writer:
            writer.write_table(changed)
            own = pq.read_metadata(path).metadata[b"kinestream"]
            writer.add_key_value_metadata({"kinestream": own})
        path.with_suffix(".new").replace(path)
    report, export = cli("report", "old", "--json"), cli("export", "old", "-o", "out")
    export.succeeds()
    for shown in (report.succeeds().stdout, contents(tmp_path / "out")):
        assert KEPT in shown and SECRET not in shown
    assert SECRET in contents(store)  # an input is never written to


def test_an_old_trace_file_is_redacted_and_its_slow_span_is_logged_without_metadata(cli, tmp_path):
    text = f"request (prompt=it (took) took {SECRET}) took 2.0 s, not 1.0 ms"
    details = {"span": "request", "metadata": {"prompt": f"it (took) took {SECRET}"}}
    incident = {"type": "slow_span", "start_ns": 1000, "end_ns": 2000, "text": text}
    lane = {"pid": 1, "tid": 1, "ts": 1}
    events = [
        lane | {"ph": "X", "cat": "cpu_op", "name": "op", "dur": 5},
        lane | {"ph": "M", "name": "process_name", "args": {"name": OLD_COMMAND}},
        lane | {"ph": "M", "name": "kinestream_incident", "args": incident | {"details": details}},
    ]
    header = {"kinestream": {"pid": 1, "command": OLD_COMMAND}}
    (tmp_path / "t.json").write_text(json.dumps(header | {"traceEvents": events}))
    replay = cli("replay", "t.json", "--speed", "max", "--linger", 0, "--trace-dir", "out")
    assert "pid 1: request took 2.0 s, not 1.0 ms\n" in replay.succeeds().stderr
    assert SECRET not in replay.stderr
    written = contents(tmp_path / "out")
    assert KEPT in written and "--hf-token " + SECRET not in written


@pytest.mark.parametrize(
    "command",
    [
        "kinestream run --notify {} -- true",
        "kinestream run --notify={} -- true",
        "env KINESTREAM_NOTIFY={} true",
        "sh -c 'kinestream serve --notify {} --job a'",
        """python -c 'profile(notify="{}")'""",
    ],
)
def test_a_recorded_command_has_no_webhook_and_keeps_a_jobs_own_notify(command):
    url = f"http://{SECRET}.invalid/{SECRET}?a=1&b={SECRET}"
    assert Process(1, command=command.format(url)).command == command.format("REDACTED")
    assert Process(1, command=command.format("email")).command == command.format("email")


def test_what_an_older_host_sends_is_redacted_on_the_hub():
    process = Process(1)
    vars(process)["command"] = OLD_COMMAND
    message = encode_message(
        "host", 0, 0, [*encode_entries(Batch(process, NO_ROWS, 1), False, 1 << 20)]
    )
    assert decode_message(message)[1][0].process.command == f"python {KEPT}"


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "--", f"HF_TOKEN={SECRET}", "python"],
        ["run", "--", OLD_COMMAND],
        ["serve", "--", "python", *ARGUMENTS],
        ["pause", f"nothing://me:{SECRET}@127.0.0.1/"],
    ],
)
def test_an_error_does_not_repeat_a_secret(cli, arguments):
    failed = cli(*arguments)
    assert failed.status and "REDACTED" in failed.stderr and SECRET not in failed.stderr


def test_a_slow_or_stuck_spans_metadata_is_in_the_trace_and_not_in_the_log(run):
    script = f"""
        import threading, time, kinestream
        def handle(wait, *arguments):
            with kinestream.span("request", prompt={SECRET!r}):
                wait(*arguments)
        for seconds in [0.005] * 40 + [1.1]:
            handle(time.sleep, seconds)
        threading.Thread(target=handle, args=[time.sleep, 1000], daemon=True).start()
        input()
    """
    job = run(script, "--hang-seconds", 2, "--slow-step-factor", 50, "--observer", "jsonl")
    for incident_type in ("slow_span", "hang"):
        (told,) = eventually(lambda sort=incident_type: job.incidents(sort, span="request"))
        job.says(re.escape(told["text"]))
    assert SECRET.encode() not in job.get("metrics")
    job.tell()
    assert SECRET not in job.succeeds().stderr
    incidents = {one["type"]: one for one in api.report(job.folder)["incidents"]}
    for incident in (incidents["slow_span"], incidents["hang"]):
        assert incident["details"]["metadata"] == {"prompt": SECRET}
        assert SECRET not in incident["text"]
