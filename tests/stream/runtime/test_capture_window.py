"""When the jobs have to hear of a capture, and how long it waits for them."""

import msgpack
import numpy as np
from kinestream.stream.config.capture_request import Request
from kinestream.stream.link.steps import STEP_TID
from kinestream.stream.model.batch import Batch
from kinestream.stream.model.process import Process
from kinestream.stream.model.rows import NO_ROWS
from kinestream.stream.runtime.capture_window import CaptureWindow
from kinestream.stream.wire.websocket import MESSAGE_ROWS, activity_messages, unpack_batch

from tests.activities import MS, SECOND, annotation, span


def test_one_slow_step_does_not_put_off_a_capture_that_is_a_second_away():
    window, process, now_ns = CaptureWindow(Request(start_iteration=105), 0), Process(1), 0
    for number, took_ns in enumerate([9 * SECOND, 10 * MS, 10 * MS, 500 * MS]):
        step = annotation(f"ProfilerStep#{number}", now_ns, now_ns + took_ns, tid=STEP_TID)
        window.feed(Batch(process, step, now_ns := now_ns + took_ns))
    assert window.begins_within(SECOND) and not window.begins_within(SECOND - MS)


def seconds_until_done(clock_and_stack_lag_at):
    """For a window of the first second, and a process that is heard from every second."""
    window, process = CaptureWindow(Request(seconds=1), 0), Process(7)
    for second in range(1, 100):
        if window.is_done(second * SECOND):
            return second, window.warnings()
        if state := clock_and_stack_lag_at(second):
            clock_ns, lag_ns = (round(one * SECOND) for one in state)
            window.feed(Batch(process, NO_ROWS, clock_ns, stack_lag_ns=lag_ns))
    return None


def test_it_waits_for_late_stacks_and_for_an_agent_that_is_behind():
    assert seconds_until_done(lambda now: (now, 0)) == (3, [])
    assert seconds_until_done(lambda now: (now, now * (now < 9))) == (10, [])
    assert seconds_until_done(lambda now: (now / 10, 0)) == (15, [])
    assert seconds_until_done(lambda now: now > 3 and (now, 0)) == (5, [])


def test_it_says_when_it_gives_up_on_a_process():
    said = ["pid 7 had not reported all of the window, so the capture may lack its end"]
    assert seconds_until_done(lambda now: (0.5, 0)) == (7, said)
    assert seconds_until_done(lambda now: (now, now)) == (32, said)
    assert seconds_until_done(lambda now: None) == (7, [])


def test_a_client_does_not_stop_before_the_message_that_has_the_stacks():
    window, process, known = CaptureWindow(Request(seconds=1), 0), Process(7), {}
    queued = Batch(process, NO_ROWS, 3 * SECOND, stack_lag_ns=3 * SECOND)
    large = Batch(process, span("op", np.arange(MESSAGE_ROWS + 1), SECOND), 4 * SECOND)
    done = []
    for message in (*activity_messages(queued), *activity_messages(large)):
        window.feed(unpack_batch(msgpack.unpackb(message), known))
        done.append(window.is_done())
    assert done == [False, False, True]
