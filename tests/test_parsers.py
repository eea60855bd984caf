"""Damaged bytes, for each parser that takes them from outside. `make fuzz` runs many more."""

import contextlib
import gzip
import json
from urllib.parse import parse_qs

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kinestream.sinks.websocket.stream_route import Selection
from kinestream.stream.config.options import OPTIONS, resolve
from kinestream.stream.config.settings import Config
from kinestream.stream.model.errors import KinestreamError
from kinestream.tools.inputs import summarise_files

pytestmark = pytest.mark.fuzz
PIECES = st.binary(max_size=3) | st.sampled_from(
    [b"-", b"9" * 19, b"1e400", b"null", b'"', b"[", b"{}", b"\\ud800", b"\0", b"\n", b".5", b"%ff"]
)


@st.composite
def damaged(draw, original):
    data = bytearray(original)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 3))] = draw(PIECES)
    return bytes(data)


def event(category, name, pid=1, **args):
    return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": 7, "ts": 5, "dur": 9} | {
        "args": args | {"External id": 1, "correlation": 2}
    }


TRACE = json.dumps(
    {
        "baseTimeNanoseconds": 10**18,
        "distributedInfo": {"rank": 1, "world_size": 2},
        "kinestream_parts": [{}, {"kinestream": {"pid": 1}}],
        "traceEvents": [
            event("user_annotation", "ProfilerStep#1"),
            event("cpu_op", "c10d::allreduce_", (1 << 24) + 1),
            event("cuda_runtime", "cudaLaunchKernel"),
            event("kernel", "ncclKernel_AllReduce", 0, device=0, stream=7, bytes=8),
        ],
    },
    separators=(",", ":"),
).encode()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers") / "input"


@given(damaged(TRACE) | damaged(gzip.compress(TRACE, mtime=0)))
def test_a_damaged_trace_is_analysed_or_refused(path, data):
    path.write_bytes(data)
    try:
        assert summarise_files(Config(), {path: True}).activities > 0
    except KinestreamError as error:
        assert str(path) in str(error) or "nothing to replay" in str(error)


@given(
    st.sampled_from(OPTIONS[:-1]),
    damaged(b"1") | damaged(b"nats://a:b@c:1") | damaged(b"kinestream.a.*"),
)
def test_any_value_of_an_option_in_a_file_is_read_or_refused(path, option, value):
    path.write_bytes(b"%b=%b\n" % (option.name.encode(), value))
    try:
        assert isinstance(resolve({"config": str(path)}), Config)
    except KinestreamError as error:
        assert str(path) in str(error) or "--" in str(error)


@given(damaged(b"kind=kernel,cpu_op&pid=1,2&name=a*[b]&history=1"))
def test_a_damaged_query_is_read_or_refused(data):
    with contextlib.suppress(ValueError):
        assert Selection.parse(parse_qs(data.decode("latin-1"), keep_blank_values=True)).kinds
