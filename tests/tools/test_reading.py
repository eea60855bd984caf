"""The progress of reading trace files."""

import gzip
import json

import pytest
from kinestream.tools import reading

from tests.traces import Trace


@pytest.fixture
def read(tmp_path, capfd):
    events = Trace().launch("aten::mm", "gemm", 100, 50).events
    (path := tmp_path / "t.json.gz").write_bytes(gzip.compress(json.dumps(events).encode()))

    def read():
        with reading.open_recordings({path: True}, pytest.fail, None) as found:
            assert len(found) == 1
        return capfd.readouterr()

    return read


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_slow_reading_shows_progress_and_only_a_terminal_a_bar(
    read, monkeypatch, is_terminal
):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(reading, "_BAR_AFTER_SECONDS", 3600)
    assert read() == ("", "")
    monkeypatch.setattr(reading, "_BAR_AFTER_SECONDS", 0)
    out, err = read()
    assert not out and "100%" in err and ("\x1b[" in err) == is_terminal
