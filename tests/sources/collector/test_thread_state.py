"""What the system says of a stalled thread, on real threads of the test's own."""

import contextlib
import os
import select
import threading

import pytest
from kinestream.sources.collector.stacks.thread_state import ThreadWatch
from kinestream.stream.model.stacks import ThreadState

from tests.support import eventually


@contextlib.contextmanager
def thread_in(work):
    """`work` is given an event and a descriptor. Each tells it when to end."""
    ended, (reading, writing) = threading.Event(), os.pipe()
    thread = threading.Thread(target=work, args=(ended, reading))
    thread.start()
    try:
        yield thread.native_id
    finally:
        ended.set(), os.close(writing), thread.join(), os.close(reading)


def write_a_checkpoint(ended, _):
    with open(os.devnull, "wb", 0) as file:
        while not ended.wait(0.001):
            file.write(b"x")


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda ended, _: ended.wait(), ThreadState.BLOCKED),
        (lambda _, pipe: select.select([pipe], [], []), ThreadState.AWAITS_INPUT),
        (lambda _, pipe: os.read(pipe, 1), ThreadState.AWAITS_INPUT),
        (write_a_checkpoint, ThreadState.IN_IO),
    ],
    ids=["lock", "select", "read", "writing"],
)
def test_a_lock_a_wait_for_input_and_writing_are_told_apart(work, expected):
    watch = ThreadWatch(os.getpid())
    with thread_in(work) as tid:
        eventually(lambda: watch.state(tid) == expected)


def test_a_thread_that_computes_is_running_and_one_that_is_gone_is_unknown():
    watch = ThreadWatch(os.getpid())
    assert watch.state(threading.get_native_id()) == ThreadState.RUNNING
    assert watch.state(2**22 + 1) == ThreadState.UNKNOWN
