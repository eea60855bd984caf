"""How records become JSON."""

import json

import kinestream
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kinestream.stream.results.encoding import encode, json_text
from kinestream.stream.results.records import NameRow, StepFigures

from tests.support import KINESTREAM
from tests.traces import Trace


@given(st.text())
@pytest.mark.fuzz
def test_any_name_is_printed_in_inert_ascii_and_reads_back(name):
    text = json_text({name: NameRow(name, "\udc80", 1 << 62, 0)})
    assert text.isascii() and text.replace("\n", "").isprintable()
    row = {"name": name, "label": "\ufffd", "total_ns": 1 << 62, "count": 0}
    assert json.loads(text) == {name: row}


def test_a_browser_gets_what_a_double_cannot_hold_as_a_string():
    row = NameRow("", "", 1 << 53, (1 << 53) - 1, max_ns=np.int64(-1 << 60), max_start_ns=None)
    assert json.loads(encode(row)) == {
        "name": "",
        "label": "",
        "total_ns": "9007199254740992",
        "count": 9007199254740991,
        "max_ns": "-1152921504606846976",
        "max_start_ns": None,
    }


def test_step_figures_are_empty_with_no_steps_and_else_keep_their_zeros():
    assert json.loads(json_text(StepFigures())) == {}
    assert json.loads(json_text(StepFigures(1, busy_ns=0))) == {"count": 1, "busy_ns": 0}


def test_steps_that_are_written_in_pieces_are_those_of_the_python_api(start, tmp_path):
    trace = Trace()
    for number in range(5000):
        trace.add("user_annotation", f"ProfilerStep#{number}", 100 * number + 20, 100)
    path = trace.launch("aten::mm", "gemm", 50, 10).write(tmp_path / "t.json")
    printed = json.loads(start(KINESTREAM, "report", path, "--json").succeeds().stdout)
    (steps,) = (process["steps"] for process in printed["processes"])
    assert [(step["number"], step["start_ns"], step["duration_ns"]) for step in steps] == [
        (number, 100_000 * number + 20_000, 100_000) for number in range(5000)
    ]
    assert kinestream.report(path)["processes"][0]["steps"] == steps
