"""Activities cross Parquet unchanged, and no file can do more than be called damaged."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kinestream.stream.model.kinds import Kind
from kinestream.stream.model.metadata import encode_metadata
from kinestream.stream.model.rows import COLUMNS, NO_TIME, Rows
from kinestream.stream.wire.store.activities import from_stored, to_stored
from kinestream.stream.wire.store.names import StoreFile, files_in
from kinestream.stream.wire.store.parquet import DamagedError, Decoder, Encoder, NewerFormatError
from kinestream.stream.wire.store.tables import Activities

pytestmark = pytest.mark.fuzz
WHOLE, TIME = st.integers(-(1 << 62), 1 << 62), st.integers(-(1 << 60), 1 << 60)
KEYS = st.sampled_from(["Ev Idx", "Record function id", 'x,"Ev Idx']) | st.text(max_size=4)
ARGUMENTS = st.dictionaries(KEYS, WHOLE | st.text(max_size=4) | st.floats(), max_size=3)
ROW = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(Kind),
        **dict.fromkeys(("name", "op", "category"), st.text(max_size=6)),
        "metadata": ARGUMENTS.map(encode_metadata),
        "event_fields": st.sampled_from([b"", b',"ph":"i"']),
        "start_ns": TIME,
        "launch_ns": TIME | st.just(NO_TIME),
        **dict.fromkeys(("tid", "id", "correlation"), WHOLE),
        "device": st.integers(-1, 300),
        "sequence": st.integers(-1, 1 << 62),
        "gb_per_s": st.floats(),
        "probability": st.sampled_from([0, 0.25, 1]),
    }
)


def encoded(rows, folder):
    file, encoder = StoreFile(0, 10**9, "0123456789ab-1", False, folder), Encoder(Activities)
    return file, encoder.add(to_stored(rows, "p", 0)) + encoder.finish(file.id)


def decoded(file, data):
    file.path.write_bytes(data)
    with Decoder(file, Activities) as decoder:
        return from_stored(decoder.read(Activities))


def listed(rows):
    return sorted(map(repr, zip(*(rows[name].tolist() for name in COLUMNS), strict=True)))


@given(st.lists(ROW, min_size=1, max_size=8))
@settings(max_examples=max(settings().max_examples // 2, 50))
def test_activities_cross_exactly(tmp_path, given_rows):
    rows = Rows.of(**{name: [row[name] for row in given_rows] for name in given_rows[0]})
    rows = rows.replace(end_ns=rows["start_ns"] + np.arange(len(rows)) ** 9)
    assert listed(decoded(*encoded(rows, tmp_path))) == listed(rows)


@given(st.floats(0, 1), st.binary(max_size=3), st.integers(0, 3))
def test_changed_bytes_give_the_same_activities_or_are_called_damage(tmp_path, share, new, cut):
    rows = Rows.of(kind=Kind.KERNEL, name=["a", "b"], start_ns=[1, 2], end_ns=5, metadata=b'"a":1')
    file, data = encoded(rows, tmp_path)
    at = int(share * len(data))
    with contextlib.suppress(DamagedError, NewerFormatError, ValueError):
        assert listed(decoded(file, data[:at] + new + data[at + cut :])) == listed(rows)


@given(st.integers(-(1 << 61), 1 << 61), st.integers(0, 1 << 60), st.booleans())
def test_name_covers_its_period(tmp_path_factory, start_ns, length_ns, is_kept):
    folder = tmp_path_factory.mktemp("names")
    StoreFile(start_ns, start_ns + length_ns, "0123456789ab-7", is_kept, folder).path.touch()
    (found,) = files_in(folder)
    assert 0 <= start_ns - found.start_ns < 10**9 > found.end_ns - start_ns - length_ns >= 0
    assert found.is_kept == is_kept and found.path.exists()
