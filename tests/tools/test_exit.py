"""A command that ends while one of its threads is inside Arrow."""

import signal
import sys

from websockets.sync.client import connect

from tests.stores import Job
from tests.support import JOBS


def test_view_that_is_stopped_while_it_reads_the_store_ends_well(start, tmp_path):
    Job(tmp_path).steps(3, final=True)
    viewer = start(sys.executable, JOBS / "slow_disk.py", "view", ".")
    with connect(f"ws{viewer.url[4:]}view", proxy=None) as page:
        page.send('{"type": "history"}')
        viewer.says("the disk is slow")
        assert viewer.stop().succeeds().stdout == "a plug-in's last words\n"


def test_ctrl_c_while_a_store_is_written_gives_its_own_status(start, tmp_path):
    event = (
        '{"ph": "X", "cat": "cpu_op", "name": "aten::mm", "ts": 1, "dur": 5, "pid": 1, "tid": 1}'
    )
    (tmp_path / "trace.json").write_text(f"[{event}]")
    viewer = start(sys.executable, JOBS / "slow_disk.py", "view", "trace.json")
    viewer.says("the disk is slow")
    viewer.process.send_signal(signal.SIGINT)
    assert viewer.finish().status == 128 + signal.SIGINT, viewer.stderr
