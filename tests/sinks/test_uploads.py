"""--upload, against a real MinIO."""

import contextlib
import http.client
import http.server
import json
import os
import shutil
import signal
import threading
from pathlib import Path

import kinestream as api
import pytest
import trio
from kinestream.sinks.s3.uploads import Uploads
from kinestream.stream.runtime.observers import Observers
from kinestream.stream.runtime.status import UploadCounts
from kinestream.stream.wire.store.bucket import open_s3
from pyarrow import fs
from pyarrow.fs import FileSelector, S3FileSystem

from tests.stores import Job
from tests.support import ROOT, eventually, free_port, require

SECRET = "a-secret-that-no-log-may-have"


class Minio:
    def __init__(self, start, folder):
        local = shutil.which("minio", path=ROOT / "build/minio/bin")
        self._program = require(shutil.which("minio") or local, "MinIO")
        self._start, self._folder, self.port = start, folder, free_port()
        (folder / "bucket").mkdir(parents=True)

    def start(self):
        self._server = self._start(
            *(self._program, "server", "--address", f"127.0.0.1:{self.port}", self._folder),
            MINIO_ROOT_USER="tester",
            MINIO_ROOT_PASSWORD=SECRET,
            HOME=self._folder.parent,
            MINIO_UPDATE="off",
            MINIO_BROWSER="off",
        )
        self._server.says("API: ")

    def kill(self):
        self._server.kill()


@pytest.fixture
def minio(start, tmp_path, monkeypatch):
    server = Minio(start, tmp_path / "minio")
    given = {"ACCESS_KEY_ID": "tester", "SECRET_ACCESS_KEY": SECRET, "REGION": "us-east-1"}
    given |= {"ENDPOINT_URL": f"http://127.0.0.1:{server.port}", "EC2_METADATA_DISABLED": "true"}
    for name, value in given.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    server.start()
    return server


def test_uploads_survive_a_restart_and_every_reader_gives_what_the_folder_does(minio, kinestream):
    place = "s3://bucket/a run/1"
    agent = kinestream("demo", "--simulated", "--files", "store", "--upload", place)
    minio.kill()
    eventually(lambda: agent.metric("upload_failures_total"))
    eventually(lambda: agent.metric("upload_waiting_files"))
    assert not agent.metric("uploaded_bytes_total")
    minio.start()
    eventually(lambda: agent.metric("uploaded_bytes_total"))
    agent.process.send_signal(signal.SIGINT)
    assert "not uploaded" not in agent.succeeds().stderr
    assert f"uploads to {place} are delayed: network connection" in agent.stderr

    local, remote = (kinestream("report", one, "--json") for one in (agent.folder, place))
    compared = kinestream("diff", agent.folder, place, "--fail-over", 0.01)
    viewer = kinestream("view", place)
    wrong = kinestream("report", place, AWS_SECRET_ACCESS_KEY=f"{SECRET}-not")
    report = json.loads(remote.succeeds().stdout)
    assert report == json.loads(local.succeeds().stdout) and report["kernels"]
    assert compared.succeeds() and b"<canvas" in viewer.get("")
    assert wrong.finish().status == 1 and "cannot list s3://bucket/a run/1" in wrong.stderr
    assert SECRET not in agent.stderr + wrong.stderr
    files = filter(Path.is_file, agent.folder.rglob("*"))
    assert not any(SECRET.encode() in path.read_bytes() for path in files)
    with pytest.raises(api.KinestreamError, match="s3://bucket/other has no store"):
        api.report("s3://bucket/other")


def test_the_next_agent_sends_what_is_left_and_what_the_quota_took_is_counted(minio, tmp_path):

    folder, counts = tmp_path / "traces", UploadCounts()
    Job(folder).steps(20, final=True)
    (folder / "captures").mkdir()
    for name in ("a.pt.trace.json.gz", "b.pt.trace.json.gz", "mine.txt"):
        (folder / "captures" / name).write_bytes(b"\x1f\x8b")
    expected = api.report(folder / "store")["kernels"]

    async def upload(observers):
        uploads = Uploads(folder, "missing", "next", counts, observers)
        with trio.move_on_after(60) as patience:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(uploads.run)
                while not counts.failures:
                    await trio.sleep(0.02)
                nursery.cancel_scope.cancel()
        assert not patience.cancelled_caught
        (folder / "captures/b.pt.trace.json.gz").unlink()
        S3FileSystem(allow_bucket_creation=True, endpoint_override=endpoint).create_dir("missing")
        await uploads.finish()

    endpoint = f"http://127.0.0.1:{minio.port}"
    with contextlib.closing(Observers()) as observers:
        trio.run(upload, observers)
    assert (counts.lost_files, counts.waiting_files) == (1, 0)
    listed = open_s3("missing").get_file_info(FileSelector("missing/captures"))
    assert [(one.base_name, one.size) for one in listed] == [("a.pt.trace.json.gz", 2)]
    assert api.report("s3://missing")["kernels"] == expected != []


class Gate(http.server.BaseHTTPRequestHandler):
    """Passes requests on to MinIO, but for those that the server's `verdict` has an error for."""

    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while self.headers.get("Transfer-Encoding") and (size := int(self.rfile.readline(), 16)):
            body += self.rfile.read(size + 2)[:-2]
        del self.headers["Transfer-Encoding"], self.headers["Expect"]
        if verdict := self.server.verdict(self.command, self.path):
            status, headers = verdict[0], []
            reply = f"<Error><Code>{verdict[1]}</Code></Error>".encode()
        else:
            behind = http.client.HTTPConnection("127.0.0.1", self.server.minio_port)
            with contextlib.closing(behind):
                behind.request(self.command, self.path, body, dict(self.headers))
                answer = behind.getresponse()
                status, headers, reply = answer.status, answer.getheaders(), answer.read()
        self.send_response_only(status)
        for header in (dict(headers) or {"Content-Length": len(reply)}).items():
            if header[0] != "Transfer-Encoding":
                self.send_header(*header)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(reply * (self.command != "HEAD"))

    do_HEAD = do_GET = do_POST = do_DELETE = do_PUT


@pytest.fixture
def gate(minio, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Gate) as server:
        server.minio_port, server.verdict = minio.port, lambda method, path: None
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


def test_a_file_that_cannot_go_holds_up_no_other_and_goes_once_it_can(gate, tmp_path, monkeypatch):
    def verdict(method, path):
        if "unlisted" in path and method in ("HEAD", "GET"):
            return 403, "AccessDenied"
        if "large" in path and method != "PUT":  # which only its data shows
            return None
        return next((error for name, error in errors.items() if name in path), None)

    def open_unless_locked(path, *mode):  # root may read any file
        return real_open(path.parent if "locked" in path.name else path, *mode)

    def uploaded():
        listed = bucket.get_file_info(FileSelector("bucket/captures"))
        return {one.base_name.partition(".")[0] for one in listed}

    async def upload():
        with trio.fail_after(60):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(uploads.run)
                while not counts.failures or counts.waiting_files != 5:
                    await trio.sleep(0.02)
                assert await trio.to_thread.run_sync(uploaded) == {"fine", "unlisted"}
                del errors["denied"], errors["broken"]
                nursery.cancel_scope.cancel()
        await uploads.finish()

    errors = {"denied": (403, "AccessDenied"), "large": (400, "EntityTooLarge")}
    errors |= {"broken": (500, "InternalError")}
    folder, counts, said, real_open = tmp_path / "traces", UploadCounts(), [], Path.open
    Job(folder).steps(20, final=True)
    (folder / "captures").mkdir()
    for name in (*errors, "locked", "unlisted", "fine", os.fsdecode(b"\xff")):
        (folder / f"captures/{name}.pt.trace.json.gz").write_bytes(b"\x1f\x8b")
    os.mkfifo(folder / "captures/pipe.pt.trace.json.gz")
    (folder / "captures/link.pt.trace.json.gz").symlink_to("fine.pt.trace.json.gz")
    (folder / "store/loop").symlink_to("loop")
    gate.verdict, bucket = verdict, open_s3("bucket")
    monkeypatch.setattr(Path, "open", open_unless_locked)
    monkeypatch.setattr("kinestream.sinks.s3.uploads.ROUND_SECONDS", 0.05)
    with contextlib.closing(Observers(lambda event: said.append(event.data.get("text")))) as log:
        uploads = Uploads(folder, "bucket", "next", counts, log)
        monkeypatch.setattr("kinestream.sinks.s3.uploads.GROWING_SECONDS", 0)
        trio.run(upload)
    (folder / "store/loop").unlink()
    assert uploaded() == {"fine", "unlisted", "denied", "broken"}
    assert api.report("s3://bucket")["kernels"] == api.report(folder / "store")["kernels"] != []
    text = "\n".join(filter(None, said))
    assert "upload captures/denied.pt.trace.json.gz to s3://bucket: access denied" in text
    assert all(f"upload {key}" in text for key in ("captures/large", "captures/lock", "store/loop"))
    assert "3 files were not uploaded" in text and not counts.lost_files


def test_a_buckets_region_is_looked_up_unless_an_endpoint_is_set(monkeypatch):
    def resolve(bucket):
        asked.append(bucket)
        if bucket == "unreachable":
            raise OSError("no route")
        return "eu-north-1"

    asked = []
    monkeypatch.setattr(fs, "resolve_s3_region", resolve)
    monkeypatch.setattr(fs, "S3FileSystem", dict)  # so that no connection is opened
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    assert open_s3("bucket/a/prefix")["region"] == "eu-north-1"
    assert open_s3("unreachable")["region"] is None
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    assert open_s3("local")["region"] is None and asked == ["bucket", "unreachable"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--upload", f"s3://tester:{SECRET}@bucket"], "the value is not s3://bucket"),
        (["--upload", "s3://bucket/../x"], "the value is not s3://bucket"),
        (["--upload", "s3://bucket", "--files", "chrome"], "--upload copies the store"),
    ],
)
def test_a_bad_place_is_refused(kinestream, options, reason):
    refused = kinestream("run", *options, "--", "true").finish()
    assert refused.status == 2 and reason in refused.stderr and SECRET not in refused.stderr
