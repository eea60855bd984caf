"""The routes of dashboards, their limits, and many viewers at once."""

import contextlib
import json
import socket
import sys
import threading
import time
import urllib.error
from pathlib import Path

import pytest
from kinestream.sinks.websocket import limits
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support import PATIENCE_S, eventually, shared


def open_view(agent, route="view", **options):
    return connect(f"ws{agent.url[4:]}{route}", proxy=None, max_size=None, **options)


def next_of(connection, sort):
    while (message := json.loads(connection.recv(PATIENCE_S)))["type"] != sort:
        pass
    return message


def refusal(agent, path, **headers):
    with pytest.raises(urllib.error.HTTPError) as caught:
        agent.get(path, **headers)
    with caught.value as error:
        return error.code, error.read().decode()


def stalled(agent, route, request):
    """Asks, and then never reads."""
    raw = socket.socket()
    raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    raw.connect(("127.0.0.1", agent.port))
    raw.sendall(
        f"GET /{route} HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n".encode()
    )
    assert raw.recv(12) == b"HTTP/1.1 101"
    raw.sendall(bytes([0x81, 0x80 | len(request), 0, 0, 0, 0]) + request.encode())
    return raw


class Dashboard(threading.Thread):
    """Applies frames as the protocol's page says, and counts the activities that they stand for."""

    def __init__(self, connection, request):
        super().__init__(daemon=True)
        self.connection, self.items = connection, []
        connection.send(request)
        self.start()

    def run(self):
        for message in map(json.loads, self.connection):
            if message["type"] == "frame":
                origin, edge = int(message["origin_ns"]), message["from_ns"]
                kept = [one for one in self.items if edge is None or one[0] < int(edge)]
                self.items = kept * message["patch"] + [
                    (origin + lane["start"][at] + lane["duration"][at], count)
                    for lane in message["lanes"]
                    for at, count in enumerate(lane["count"])
                ]

    @property
    def count(self):
        return sum(count for _, count in self.items)


def test_fifty_viewers_five_of_them_stalled_cost_the_others_nothing(simulate):
    script = """
        while sim.checkpoint() == "more\\n":
            for number in range(20_000):
                sim.end(sim.begin(f"op{number % 300}"))
    """
    job = simulate(script, "--history-mb", 8)
    wide, fine = (
        json.dumps({"type": "view", "span_ns": span_ns, "pixels": pixels})
        for span_ns, pixels in ((300 * 10**9, 4000), (10**8, 16_000))
    )
    status = Path(f"/proc/{job.agent_pid}/statm")
    with contextlib.ExitStack() as stack:
        for route in ("view", "view", "ws", "ws", "ws"):
            stack.enter_context(stalled(job, route, fine))
        exact = job.viewer()
        others = [Dashboard(stack.enter_context(open_view(job)), wide) for _ in range(44)]
        resident = []
        for rounds in range(1, 61):
            job.line(), job.tell("more")
            exact.wait_for(lambda made=20_000 * rounds: sum(map(len, exact.batches)) >= made)
            resident.append(int(status.read_text().split()[1]) * 4096)
        total = exact.wait_for(lambda: sum(map(len, exact.batches)))
        eventually(lambda: all(one.count >= total for one in others), "every viewer's share")
        assert job.metric("dropped_total") == job.metric("dropped_total", stage="viewer") > 0
        # Holding the second half for even one stalled viewer would take 50 MB.
        assert resident[-1] - resident[29] < 25e6
        began = time.monotonic()
        job.succeeds()
        assert time.monotonic() - began < limits.SEND_SECONDS / 2  # it did not wait them out
        total = exact.until_end().messages[-1]["activities"]
        for one in others:
            one.join(PATIENCE_S)
    assert {one.count for one in others} == {total} == {sum(map(len, exact.batches))}
    assert not exact.of_type("gap")
    assert f"{total:,} activities" in job.stderr and "sink:" not in job.stderr


@pytest.fixture
def demo(kinestream):
    allowed = "--allow-host", "GPU.example:8443", "--allow-origin", "https://board.example:443/"
    return kinestream("demo", "--simulated", "--no-trace", *allowed)


def test_other_hosts_and_origins_are_refused_unless_named(demo):
    for headers in (
        {"Host": "gpu.example"},
        {"Origin": "https://board.example"},
        {"Origin": "https://gpu.example"},
    ):
        assert b"<canvas" in demo.get("", **headers)
    for path in ("", "metrics", "trace", "view"):
        assert "--allow-host" in refusal(demo, path, Host="gpu.example.evil")[1]
        for origin in ("http://board.example", "https://gpu.example:444", "null"):
            assert refusal(demo, path, Origin=origin)[0] == 403
    with open_view(demo, origin="https://board.example") as connection:
        assert next_of(connection, "hello")["version"] == 1


def test_requests_past_a_limit_are_refused_with_the_reason(demo):
    assert refusal(demo, "trace?start_ns=x")[0] == 400
    assert refusal(demo, "trace?start_ns=1&end_ns=2")[0] == 404
    with open_view(demo) as connection:
        for request, reason in (
            ("[", "JSON object"),
            ('{"type":"view","span_ns":1,"pixels":99999}', "pixels must be"),
            ('{"type":"summary","span_ns":-1}', "span_ns must be"),
        ):
            connection.send(request)
            assert reason in next_of(connection, "refused")["reason"]
        connection.send(" " * (limits.MAX_REQUEST_BYTES + 1))
        with pytest.raises(ConnectionClosed, match="1009"):
            next_of(connection, "never")
    with contextlib.ExitStack() as stack, pytest.raises(InvalidStatus, match="503"):  # noqa: PT012
        for _ in range(limits.MAX_VIEWERS + 1):
            stack.enter_context(open_view(demo, close_timeout=0))
    assert demo.get("healthz") == b"ok\n"
    assert "Traceback" not in demo.stop().stderr


def test_a_client_that_asks_too_often_is_refused(start):
    # A busy machine cannot make requests as fast as the real limit allows.
    script = (
        "from kinestream.sinks.websocket import limits; from kinestream.tools.cli import main\n"
        "limits.REQUESTS_PER_SECOND, limits.REQUEST_BURST = 0.001, 20; main()"
    )
    agent = start(sys.executable, "-c", script, "serve", "--socket", "s", "--no-trace")
    assert all(agent.get("format.js") for _ in range(20))
    status, reason = refusal(agent, "format.js")
    assert status == 429 and "requests a second" in reason
    assert agent.get("healthz") == b"ok\n"


def test_top_shows_the_answers_once_or_until_the_job_ends(simulate, kinestream, start):
    script = """
        with sim.op("aten::mm"):
            sim.launch("gemm\\x1b[2J[bold]", ns=1_000_000)
        sim.flush(), sim.checkpoint()
    """
    job = simulate(script)
    job.line()
    eventually(lambda: job.samples("op_gpu_seconds_total"))
    shown = kinestream("top", job.url, "--seconds", 600).succeeds().stdout
    assert "simulated GPU" in shown and "aten::mm" in shown and "gemm\\x1b[2J[bold]" in shown
    live = kinestream("top", job.url, "--seconds", 600, FORCE_COLOR=1, TERM="xterm")
    eventually(lambda: "aten::mm" in live.line())
    job.succeeds()
    assert "ended" in live.succeeds().stdout
    assert "cannot" in kinestream("top", job.url).finish().stderr


def test_a_download_of_several_ranks_gives_the_answers_of_their_files(kinestream, tmp_path):
    folder = shared("traces/dlrm_8_ranks")
    agent = kinestream("replay", folder, "--speed", "max", "--no-trace", "--linger", 100)
    agent.says("serving for")
    (tmp_path / "saved.json.gz").write_bytes(agent.get(f"trace?start_ns=0&end_ns={1 << 62}"))
    ours, theirs = (
        json.loads(kinestream("report", path, "--json").succeeds().stdout)
        for path in ("saved.json.gz", folder)
    )
    assert [one["rank"] for one in ours["processes"]] == list(range(8))
    assert (ours["ops"], ours["jobs"]) == (theirs["ops"], theirs["jobs"])
    for own, other in zip(ours["processes"], theirs["processes"], strict=True):
        assert own["devices"][0]["idle_ns"] == other["devices"][0]["idle_ns"]
