"""The parsers of configuration files and of commands."""

import contextlib

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kinestream.sinks.websocket.control_route import parse_command
from kinestream.sinks.websocket.stream_route import Selection
from kinestream.stream.config.capture_request import _KEYS, Request, parse_request
from kinestream.stream.config.key_values import ConfigError, parse_entries, read_entries
from kinestream.stream.model.errors import KinestreamError
from kinestream.stream.model.kinds import Kind

LINES = ["ACTIVITIES_DURATION_SECS=2", "ACTIVITY_TYPES=kernel,cpu_op", "REQUEST_TRACE_ID=é#1=x"]
EXPECTED = Request(seconds=2, activities=frozenset({Kind.KERNEL, Kind.CPU_OP}), trace_id="é#1=x")


@given(
    lines=st.permutations(LINES),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n# a comment\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    form=st.sampled_from(
        ["{}={}", "  {} = {}\t", '{}="{}"', "export {}='{}' # why", "{}={}  # why"]
    ),
    case=st.sampled_from([str.upper, str.lower]),
)
def test_any_usual_spelling_reads_the_same(tmp_path, lines, ending, encoding, form, case):
    pairs = (line.split("=", 1) for line in lines)
    (tmp_path / "a.conf").write_bytes(
        ending.join(form.format(case(k), v) for k, v in pairs).encode(encoding)
    )
    assert parse_request(read_entries(tmp_path / "a.conf"), pytest.fail) == EXPECTED


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("ACTIVITIES_ITERATIONS=many", "ACTIVITIES_ITERATIONS: 'many' is not a whole number"),
        ("ACTIVITIES_DURATION_MSECS=1.000", "is not a whole number"),
        ("PROFILE_REPORT_INPUT_SHAPES=maybe", "is not true or false"),
        ("PROFILE_START_TIME=1700000000", "milliseconds since 1970"),
        ("ACTIVITY_TYPES=kernal", "did you mean kernel?"),
        ("ACTIVITIES_LOG_FILE=manifold://bucket/a.json", "local file"),
        ("just words", "expected KEY=VALUE"),
    ],
)
def test_bad_value_gets_its_line_number(line, complaint):
    with pytest.raises(ConfigError, match=r"^a\.conf:3: ") as raised:
        parse_request(parse_entries(f"# first\n\n{line}", "a.conf"), pytest.fail)
    assert complaint in str(raised.value)


@given(
    st.lists(st.tuples(st.sampled_from([*_KEYS, "OTHER", ""]), st.text() | st.integers().map(str)))
)
@pytest.mark.fuzz
def test_any_file_is_read_or_refused_by_line(pairs):
    try:
        parse_request(parse_entries("\n".join(map("=".join, pairs)), "a.conf"), lambda _: None)
    except ConfigError as error:
        complaint = str(error)
    else:
        return
    assert complaint.startswith("a.conf:") and "\n" not in complaint


_FIELD = st.sampled_from(["type", "kinds", "trace_id", "backlog_mb", "shapes", "x"])


@given(
    st.binary()
    | st.dictionaries(_FIELD, st.text() | st.booleans() | st.integers(-9, 2**40)).map(msgpack.packb)
)
@pytest.mark.fuzz
def test_any_command_is_typed_or_refused(data):
    with contextlib.suppress(KinestreamError):
        command = parse_command(data)
        assert "x" not in msgpack.unpackb(data)
        assert command.backlog_mb is None or 0 < command.backlog_mb <= 65536


@given(
    st.dictionaries(
        st.sampled_from(["kind", "pid", "name", "history", "x"]), st.lists(st.text(), min_size=1)
    )
)
def test_any_query_is_a_selection_or_refused(query):
    with contextlib.suppress(ValueError):
        assert Selection.parse(query).kinds and "x" not in query


WESTERN = ["plain", "café", "Müller", "ÉTÉ", "ü", "€5", "50°C", "µs", "it’s", "a–b"]
WORDS = [*WESTERN, "Łódź", "данные", "训练", "실험", "🚀"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    "form", ["A={}", "# a note\r\nA={}\r\n\x1a", "#" * 250_000 + "\n" + "A={}\n"], ids=len
)
def test_a_word_is_not_misread_however_short_or_long_its_file(tmp_path, encoding, form):
    for word in WESTERN if encoding == "cp1252" else WORDS:
        (tmp_path / "a.conf").write_bytes(form.format(word).encode(encoding))
        assert [entry.value for entry in read_entries(tmp_path / "a.conf")] == [word]


@given(
    value=st.text(st.characters(categories=["L", "N", "S"], exclude_characters="="), min_size=1),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_value_in_unicode_is_read_as_it_was_written(tmp_path, value, encoding):
    (tmp_path / "a.conf").write_bytes(f"A={value}".encode(encoding))
    assert [entry.value for entry in read_entries(tmp_path / "a.conf")] == [value]


def test_an_empty_file_has_no_entries_and_a_binary_one_is_refused(tmp_path):
    (tmp_path / "a.conf").touch()
    assert read_entries(tmp_path / "a.conf") == []
    (tmp_path / "a.conf").write_bytes(bytes(range(256)))
    with pytest.raises(ConfigError, match=r"a\.conf"):
        read_entries(tmp_path / "a.conf")
