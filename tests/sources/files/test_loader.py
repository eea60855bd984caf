"""Reading trace files from any producer, in any usual spelling."""

import contextlib
import gzip
import io
import json
from decimal import Decimal

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from kinestream.sinks.chrome.document import Document
from kinestream.sources.files import scanner, unpacking
from kinestream.sources.files.loader import Loader, find_files
from kinestream.stream.link.correlator import Correlator
from kinestream.stream.model.activity import activities
from kinestream.stream.model.batch import Batch, Shipment
from kinestream.stream.model.errors import KinestreamError
from kinestream.stream.model.rows import FOREVER
from kinestream.stream.wire.websocket import activity_messages
from kinestream.tools.reading import open_recordings


def event(name="op", cat="cpu_op", ts=10, dur=5, **more):
    return {"ph": "X", "cat": cat, "name": name, "pid": 1, "tid": 1, "ts": ts, "dur": dur} | more


@pytest.fixture
def read(tmp_path):
    """Returns the linked activities by name. `read.warnings` has what was said."""

    def read(content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (tmp_path / "trace").write_bytes(data)
        read.warnings = []
        loader = Loader(read.warnings.append, lambda _: None)
        try:
            (recording,) = loader.load(find_files([tmp_path / "trace"]))
            rows = recording.next_rows(FOREVER, 10**6)
        finally:
            loader.spool.close()
        rows = Correlator(capacity=256).feed(Shipment(recording.process, rows, final=True))
        batch = Batch(recording.process, rows, 0)
        document = Document(batch.snapshot, int(rows["start_ns"].min()), {})
        texts = [document.header(), *document.event_texts(rows), document.footer()]
        read.written = json.loads(b"".join(texts))
        list(activity_messages(batch))
        return {one.name: one for one in activities(rows)}

    return read


TEXT = json.dumps(
    {"traceEvents": [event("é🔥", ts="TS")], "baseTimeNanoseconds": 1000}, ensure_ascii=False
).replace('"TS"', "1700000000123456.789")


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        gzip.compress(TEXT.encode()),
        gzip.compress(TEXT.encode()[:40]) + gzip.compress(TEXT.encode()[40:]),
        f"\r\n {TEXT}\r\n\r\n".replace("}]", "},]").encode(),
        TEXT.replace("1700000000123456.789", "1.700000000123456789E+15").encode(),
        TEXT.replace("1700000000123456.789", '"1700000000123456.789"').encode(),
    ],
    ids=["plain", "BOM", "UTF-16", "gzip", "two members", "loose", "exponent", "string"],
)
def test_spellings_read_the_same_to_the_nanosecond(read, data):
    assert read(data)["é🔥"].start_ns == 1700000000123456789 + 1000
    assert read.warnings == []


def test_other_producers_events_are_kept(read):
    lane = {"pid": "browser", "tid": "main"}
    found = read(
        [
            {"ph": "B", "name": "pair", "cat": "v8", "ts": 1, "args": {"a": 1}, **lane},
            {"ph": "B", "name": "inner", "ts": 2, **lane},
            {"ph": "E", "ts": 3, **lane},
            {"ph": "E", "ts": 4, "args": {"b": 2}, **lane},
            {"ph": "E", "ts": 5, **lane},
            {"ph": "B", "name": "never ends", "ts": 6, **lane},
            {"ph": "i", "name": "moment", "s": "g", "ts": 7, **lane},
            {"ph": "C", "name": "heap", "ts": 8, "args": {"used": 1.5}, **lane},
            {"ph": "b", "name": "async", "cat": "net", "id": "0x1", "ts": 9, **lane},
        ]
    )
    assert (found["pair"].category, found["pair"].duration_ns, found["pair"].metadata) == (
        "v8",
        3000,
        {"a": 1, "b": 2},
    )
    assert found["inner"].duration_ns == 1000 and found["never ends"].metadata == {
        "unfinished": True
    }
    written = {one["name"]: one for one in read.written["traceEvents"]}
    assert (written["moment"]["s"], written["heap"]["ph"], written["async"]["id"]) == (
        "g",
        "C",
        "0x1",
    )
    assert (written["process_name"]["args"], written["thread_name"]["args"]) == (
        {"name": "browser"},
        {"name": "main"},
    )
    assert len(read.warnings) == 1 and "1 × end without begin" in read.warnings[0]


def test_invalid_utf8_lone_surrogates_and_nan_leave_a_valid_file(read):
    text = json.dumps(
        [event("BYTE \ud800", args={"x": float("nan"), "\udc00": 1e308, "big": 10**30})]
    )
    (found,) = read(text.encode().replace(b"BYTE", b"\xc0")).values()
    assert found.name == "\ufffd \ufffd"
    assert read.written["traceEvents"][-1]["args"] == {"x": "NaN", "\ufffd": 1e308, "big": 10**30}


@pytest.mark.parametrize("spell", [str, float])
def test_ids_as_strings_or_floats_still_link(read, spell):
    linked = {"External id": spell(1), "correlation": spell(9)}
    launch = event("launch", "cuda_runtime", args=linked, tid=spell(1))
    found = read([event(args={"External id": spell(1)}), launch, event("k", "kernel", args=linked)])
    assert (found["k"].op, found["k"].correlation, found["launch"].tid) == ("op", 9, 1)


def test_false_external_ids_are_replaced_by_the_op_around_the_launch(read):
    def pair(name, number, ts):
        args = {"External id": number, "correlation": number}
        return [
            event(f"{name} launch", "cuda_runtime", ts, 1, args=args),
            event(name, "kernel", 90, pid=0, args=args),
        ]

    ops = [
        event("right", args={"External id": 1}),
        event("same number", ts=50, args={"External id": 2}),
    ]
    found = read([*ops, *pair("inside", 2, 11), *pair("outside", 1, 30)])
    assert (found["inside"].op, found["outside"].op) == ("right", None)


@pytest.mark.parametrize(
    "compress", [bytes, lambda data: gzip.compress(data, 0, mtime=0)], ids=["plain", "gzip"]
)
def test_file_cut_at_any_byte_gives_what_is_whole(read, compress):
    data = compress(
        json.dumps({"traceEvents": [event(f"op {n}", ts=n + 0.5) for n in range(3)]}).encode()
    )
    for size in range(data.index(b"}") + 1, data.rindex(b"]}")):
        assert list(read(data[:size])) == [f"op {n}" for n in range(data[:size].count(b"5}"))]
        assert "is cut short" in read.warnings[0]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b"%PDF", "it is not JSON"),
        (b"PK\x03\x04", "zip data is corrupt"),
        (b'{"model": 1}', 'no "traceEvents"'),
        (b"[" + b"1," * 5000 + b"1]", "not trace events"),
        (b"[]", "nothing to replay"),
        (b'[\n{"ph": "X"},\n{"ph" "X"}' + b" " * 99 + b"]", "malformed at line 3"),
        (TEXT.encode() * 2, "more text follows"),
        (b"[" * 100_000, "nested more than 100 levels"),
        (
            json.dumps([event(args={"a": "DEEP"})])
            .replace('"DEEP"', "[" * 150 + "]" * 150)
            .encode(),
            "nested more than 100",
        ),
        (b'[{"ts": ' + b"9" * 5000 + b"}]", "number that is too long"),
        (b"\x1f\x8b" + bytes(50), "gzip data is corrupt"),
        (
            json.dumps({"kinestream": {"format": 2}, "traceEvents": [event()]}).encode(),
            "newer kinestream",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_trace_is_refused_with_the_cause(read, data, cause):
    with pytest.raises(KinestreamError, match=cause):
        read(data)


OP = b'{"ph":"X","cat":"cpu_op","pid":1,"tid":1,"ts":1,"dur":1,'


def packed(*pieces):
    """Each piece is a text and how often it repeats."""
    return b"".join(gzip.compress(text, 6) * times for text, times in pieces)


BOMBS = {
    "one value in it is over 32 MiB": [(b'{"a": "', 1), (b"x" * (1 << 22), 10)],
    "one value in it is over 16 MiB": [
        (b"[" + OP + b'"name":"', 1),
        (b"x" * 10**6, 30),
        (b'"}]', 1),
    ],
    "holds over 1,000,000 items": [
        (b"[" + OP + b'"args":[', 1),
        (b"[]," * 10**5, 15),
        (b"0]}]", 1),
    ],
    "16 MiB of white space": [(b"[", 1), (b" " * (1 << 22), 10)],
    "unpacks to over 250 times": [(b"[", 1), (b" " * (1 << 22) + OP + b'"name":"x"},', 2000)],
    "25 JSON items for each": [(b"[", 1), (OP + b'"a":[' + b"0," * 10**5 + b"0]},", 9000)],
    "top-level values other than": [(b"{", 1), (b'"a":[' + b"0," * 10**5 + b"0],", 20)],
}


@pytest.mark.parametrize("refusal", BOMBS)
def test_small_file_that_unpacks_to_a_huge_one_is_refused(read, refusal):
    with pytest.raises(KinestreamError, match=refusal):
        read(packed(*BOMBS[refusal]))


def test_oversized_file_is_refused_without_being_read_through(tmp_path):
    with (tmp_path / "huge").open("wb") as sparse:
        sparse.truncate(17 << 30)
    with pytest.raises(KinestreamError, match="over the limit of 16 GiB"):
        Loader(print, print).load(find_files([tmp_path / "huge"]))


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(
    st.lists(_JSON.filter(lambda one: '"ph"' not in json.dumps(one))),
    st.integers(2, 40),
    st.sampled_from([None, 1]),
    st.booleans(),
)
@pytest.mark.fuzz
def test_scanner_agrees_with_json_whatever_the_chunk_size(
    monkeypatch, values, chunk, indent, packed
):
    monkeypatch.setattr(unpacking, "_CHUNK_BYTES", chunk)
    text = json.dumps({"before": 12345.678, "traceEvents": values, "after": 12345}, indent=indent)
    file = io.BytesIO(gzip.compress(text.encode()) if packed else text.encode())
    found = scanner.Scanner(next(unpacking.Unpacker(file).files())[1])
    events = [one for batch in found.batches() for one in batch]
    assert json.dumps(events, default=float) == json.dumps(json.loads(text)["traceEvents"])
    assert (found.header, found.is_truncated) == (
        {"before": Decimal("12345.678"), "after": 12345},
        False,
    )


_ARGS = st.dictionaries(
    st.sampled_from(
        [
            "External id",
            "correlation",
            "device",
            "stream",
            "Sequence number",
            "Fwd thread id",
            "Op name",
            "name",
        ]
    ),
    _JSON,
)
_EVENT = st.builds(
    lambda phase, category, args, damage: event(cat=category, ph=phase, args=args) | damage,
    st.sampled_from("XXXBEiCMsb"),
    st.sampled_from(["cpu_op", "kernel", "cuda_runtime", "user_annotation", "cuda_sync", "x"]),
    _ARGS,
    st.dictionaries(
        st.sampled_from(["ts", "dur", "pid", "tid", "name", "cat", "args", "ph", "id"]),
        _JSON,
        max_size=2,
    ),
)
_HEADER = st.dictionaries(
    st.sampled_from(
        ["distributedInfo", "kinestream", "baseTimeNanoseconds", "host_name", "kinestream_counts"]
    ),
    _JSON,
    max_size=2,
)


@settings(max_examples=300)
@given(st.lists(_EVENT, max_size=6), _HEADER)
@pytest.mark.fuzz
def test_any_events_give_a_valid_trace_or_a_refusal(read, events, header):
    try:
        read(header | {"traceEvents": events})
    except KinestreamError:
        return
    assert all(one["ts"] >= 0 and one.get("dur", 0) >= 0 for one in read.written["traceEvents"])


_NUMBERS = st.sampled_from([0, 1, 2, 77, -1, 2**40, 2**63, 2**70, 1.0, 1.5, "5", None, True, [3]])
_KEYS = st.sampled_from(["External id", "correlation", "Sequence number", "Ev Idx", "external id"])
_ARGS = st.dictionaries(
    _KEYS, _NUMBERS | st.dictionaries(_KEYS, _NUMBERS) | st.just('"correlation": 9'), max_size=4
)
_CATEGORIES = st.sampled_from(["cpu_op", "kernel", "cuda_runtime", "user_annotation", "mine"])


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(_CATEGORIES, _ARGS), min_size=1, max_size=6), st.sampled_from([None, 1]))
def test_events_read_in_bulk_are_those_read_one_by_one(tmp_path, spans, indent):
    def columns(recording):
        rows = recording.next_rows(FOREVER, 100)
        names = "kind", "name", "start_ns", "metadata", "id", "op_id", "correlation", "sequence"
        return {name: rows[name].tolist() for name in names}

    events = [event(cat=cat, ts=10 * at, args=args) for at, (cat, args) in enumerate(spans * 2, 1)]
    (path := tmp_path / "t.json").write_text(json.dumps(events, indent=indent))
    loader = Loader(lambda _: None, lambda _: None)
    with contextlib.closing(loader.spool):
        one_by_one = loader.record(json.loads(path.read_text()), {})
        assert columns(loader.load({path: True})[0]) == columns(one_by_one)


def test_folder_skips_captures_and_what_is_not_a_trace(kinestream, tmp_path):
    for name in ("in/a.json", "in/deeper/no extension", "in/captures/b.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(json.dumps([event(name)]))
    (tmp_path / "in" / "settings.json").write_text("{}")
    (tmp_path / "in" / "notes.txt").write_text("hello")
    replay = kinestream("replay", "in", "in/a.json").succeeds()
    assert sorted(replay.traces().names("cpu_op")) == ["in/a.json", "in/deeper/no extension"]
    assert replay.stderr.count("skipped") == 1


def test_files_that_are_finished_or_removed_after_they_were_listed(tmp_path):
    for name in ("finished.json.part", "removed.json"):
        (tmp_path / name).write_text(json.dumps([event(name)]))
    files, warnings = find_files([tmp_path]), []
    (tmp_path / "finished.json.part").rename(tmp_path / "finished.json")
    (tmp_path / "removed.json").unlink()
    with open_recordings(files, warnings.append, None) as (recording,):
        assert recording.next_rows(FOREVER, 9)["name"].tolist() == ["finished.json.part"]
    assert len(warnings) == 1 and "removed.json: No such file" in warnings[0]
