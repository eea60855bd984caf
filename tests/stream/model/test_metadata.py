"""Metadata is valid JSON whatever it holds. The standard library says what that JSON means."""

import json
import math
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kinestream.sources.collector.texts import TextType, describe_text
from kinestream.stream.model.metadata import MAX_NESTING, decode_metadata, encode_metadata

VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(10**40), 10**40)
    | st.floats()
    | st.text()
    | st.sampled_from(["NaN", "null", "-Infinity"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


def strictly(members):
    return json.loads((b"{%b}" % members).decode(), parse_constant=pytest.fail)


@given(st.dictionaries(st.text(), VALUES))
@pytest.mark.fuzz
def test_values_come_back_with_their_types(values):
    members = encode_metadata(values)
    assert strictly(members).keys() == values.keys()
    assert repr(decode_metadata(members)) == repr(values)


@pytest.mark.parametrize(
    ("value", "written"),
    [
        ("a\ud800", "a\ufffd"),
        ({"\udc00": [math.nan, -math.inf]}, {"\ufffd": ["NaN", "-Infinity"]}),
        (Decimal("1.50"), 1.5),
        (Decimal("1e400"), "Infinity"),
        ([np.str_("a"), np.float64(2)], ["a", 2.0]),
    ],
    ids=["surrogate", "nested", "decimal", "huge decimal", "numpy"],
)
def test_what_json_lacks_has_a_valid_spelling(value, written):
    assert strictly(encode_metadata({"key": value})) == {"key": written}


@pytest.mark.parametrize(("depth", "is_kept"), [(MAX_NESTING, True), (MAX_NESTING + 1, False)])
def test_a_jobs_metadata_is_kept_only_as_deep_as_a_trace_file_is_read(depth, is_kept):
    text, warnings = b'{"a":%b%b}' % (b"[" * (depth - 1), b"]" * (depth - 1)), []
    _, members = describe_text(TextType.JSON, text, warnings.append)
    assert (members == text[1:-1], not warnings) == (is_kept, is_kept)
