"""When the jobs have to hear of a capture that begins at a given step."""

from kinestream.stream.config.capture_request import Request
from kinestream.stream.link.steps import STEP_TID
from kinestream.stream.model.batch import Batch
from kinestream.stream.model.process import Process
from kinestream.stream.runtime.capture_window import CaptureWindow

from tests.activities import MS, SECOND, annotation


def test_one_slow_step_does_not_put_off_a_capture_that_is_a_second_away():
    window, process, now_ns = CaptureWindow(Request(start_iteration=105), 0), Process(1), 0
    for number, took_ns in enumerate([9 * SECOND, 10 * MS, 10 * MS, 500 * MS]):
        step = annotation(f"ProfilerStep#{number}", now_ns, now_ns + took_ns, tid=STEP_TID)
        window.feed(Batch(process, step, now_ns := now_ns + took_ns))
    assert window.begins_within(SECOND) and not window.begins_within(SECOND - MS)
