"""A job of the release outlives an upgrade of its agent."""

import socket
import struct
from pathlib import Path

from tests.support import PATIENCE_S, eventually

SENT = Path(__file__).with_name("files") / "collector.bin"
HEAD = struct.Struct("<4sHHI")
SETTINGS, ORDERS, STACK_ORDERS = 3, 4, 5
# That collector hangs up on any other frame.
KNOWN_SIZES = {SETTINGS: 12, ORDERS: 136, STACK_ORDERS: 8}


def test_a_new_agent_reads_the_collector_and_answers_only_what_it_knows(kinestream, tmp_path):
    agent = kinestream("serve", "--socket", "socket", "--budget", "1", "--stack-hz", "0")
    answered = set()
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as answers:
        connection.settimeout(PATIENCE_S)
        eventually(lambda: connection.connect_ex(str(tmp_path / "socket")) == 0)
        connection.sendall(SENT.read_bytes())
        while not answered >= {SETTINGS, ORDERS}:
            magic, version, frame_type, size = HEAD.unpack(answers.read(HEAD.size))
            assert (magic, version, len(answers.read(size))) == (
                b"KSTM",
                1,
                KNOWN_SIZES[frame_type],
            )
            answered.add(frame_type)

    traces = agent.stop().succeeds().traces()
    assert traces.links() == [("gemm", "aten::mm")] * 3 and traces.dropped() == {}
    spans = traces.of("user_annotation", name="after")
    assert [span["args"]["rate"] for span in spans] == [0.5] * 3
    assert {"ProfilerStep#4", "ProfilerStep#5"} < {*traces.names("user_annotation")}
