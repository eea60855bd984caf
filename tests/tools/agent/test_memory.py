"""An agent gives freed memory back, also while its loop is busy."""

import itertools
import threading
from types import SimpleNamespace

import trio
from kinestream.tools.agent import memory

from tests.support import PATIENCE_S


def test_growth_is_trimmed_while_the_loop_is_held_up_and_not_after_it_has_ended(monkeypatch):
    trims, trimmers, sizes = threading.Semaphore(0), set(), itertools.count(1 << 30, 1 << 30)

    def trim(_):
        trimmers.add(threading.current_thread())
        trims.release()

    def keep_trimming(*arguments, original=memory._keep_trimming):
        original(*arguments)
        has_ended.set()

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(memory.return_freed_memory, 0)
            assert await trio.to_thread.run_sync(trims.acquire, True, PATIENCE_S)
            assert all(trims.acquire(timeout=PATIENCE_S) for _ in range(3))
            nursery.cancel_scope.cancel()

    has_ended, libc = threading.Event(), SimpleNamespace(malloc_trim=trim)
    monkeypatch.setattr(memory, "ctypes", SimpleNamespace(CDLL=lambda _: libc))
    monkeypatch.setattr(memory, "resident_bytes", lambda: next(sizes))
    monkeypatch.setattr(memory, "_keep_trimming", keep_trimming)
    trio.run(main)
    assert threading.current_thread() not in trimmers
    assert has_ended.wait(PATIENCE_S)
