"""Reads several files at once, each in a process of its own.

They are plain child processes: `multiprocessing` would fork a program that has threads, or run the
user's script again.
"""

import contextlib
import os
import queue
import subprocess
import sys
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from ...stream.model.errors import KinestreamError
from .spool import Spool
from .trace_file import FileReader, Progress, TraceFile, size_of

_MOST_WORKERS = 8
_BYTES_FOR_A_WORKER = 32 << 20  # of JSON, to be worth its start
_USUAL_PACKING = 15


def read_files(
    paths: Sequence[Path], spool: Spool, for_answers: bool, progress: Progress
) -> Generator[TraceFile]:
    """In the order given."""
    size = sum(size_of(path) * (1 if path.suffix == ".json" else _USUAL_PACKING) for path in paths)
    count = min(
        len(paths), len(os.sched_getaffinity(0)), _MOST_WORKERS, size // _BYTES_FOR_A_WORKER
    )
    # A child could not open /dev/fd/63 or /dev/stdin.
    if count < 2 or not all(path.is_file() and not path.is_relative_to("/dev") for path in paths):
        yield from map(FileReader(spool, for_answers, progress).read, paths)
        return
    idle = queue.SimpleQueue[_Worker]()

    def read(path: Path) -> TraceFile:
        worker = idle.get()
        try:
            return worker.read(path, progress)
        finally:
            idle.put(worker)

    with contextlib.ExitStack() as stack:
        threads = ThreadPoolExecutor(count)
        stack.callback(threads.shutdown, cancel_futures=True)
        for _ in range(count):
            idle.put(stack.enter_context(contextlib.closing(_Worker(spool, for_answers))))
        yield from threads.map(read, paths)


class _Worker:
    def __init__(self, spool: Spool, for_answers: bool) -> None:
        self._pipe, childs_end = Pipe()
        self._pipe.send((spool.reserve_mb, spool.fd, for_answers))
        with childs_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=childs_end.fileno(),
                pass_fds=[spool.fd],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # Ctrl-C is for the parent, which ends it
            )

    def read(self, path: Path, progress: Progress) -> TraceFile:
        try:
            self._pipe.send(path)
            while isinstance(answer := self._pipe.recv(), int):
                progress(answer)
        except (EOFError, OSError):
            status = self._process.wait()
            raise KinestreamError(f"the process that read {path} ended with {status}") from None
        if not isinstance(answer, TraceFile):
            raise answer
        return answer

    def close(self) -> None:
        with self._pipe, self._process:
            self._process.kill()


def _serve() -> None:
    with contextlib.suppress(EOFError, ConnectionError), Connection(sys.stdin.fileno()) as pipe:
        reserve_mb, fd, for_answers = pipe.recv()
        reader = FileReader(Spool(reserve_mb, fd), for_answers, pipe.send)
        while True:
            try:
                pipe.send(reader.read(pipe.recv()))
            except KinestreamError as error:
                pipe.send(error)


if __name__ == "__main__":
    _serve()
