"""Lets a worker of multiprocessing send what it holds before its parent ends it.

The parent asks, and waits for a moment, so the worker needs no signal handler.
"""

from __future__ import annotations

import _socket  # since the job may have replaced `socket.socket`, as gevent and test guards do
import contextlib
import functools
import struct
import time
from typing import Any

_PATIENCE_SECONDS = 1.0
_REST_SECONDS = 10.0  # after one has not answered, or a pool of them would each take that long
_resting_until = 0.0


def _ask_to_flush(pid: int, until_signalled: contextlib.ExitStack) -> None:
    """See native/core/termination.c. A worker that has recorded nothing does not listen."""
    global _resting_until
    connection = until_signalled.enter_context(contextlib.closing(_socket.socket(_socket.AF_UNIX)))
    connection.settimeout(_PATIENCE_SECONDS)
    connection.connect(f"\0kinestream-worker-{pid}")
    credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    if struct.unpack("3i", credentials)[0] == pid and time.monotonic() > _resting_until:
        try:
            connection.recv(1)
        except _socket.timeout:
            _resting_until = time.monotonic() + _REST_SECONDS


def watch(popen_fork: Any) -> None:
    """`terminate` and `kill` of every start method end in this one method."""
    send_signal: Any = getattr(popen_fork.Popen, "_send_signal", None)
    if send_signal is None or hasattr(send_signal, "_kinestream_flushes"):
        return

    @functools.wraps(send_signal)
    def flush_and_signal(worker: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as until_signalled:
            if worker.returncode is None:
                with contextlib.suppress(Exception):  # whatever happens, it gets its signal
                    _ask_to_flush(worker.pid, until_signalled)
            return send_signal(worker, *args, **kwargs)

    vars(flush_and_signal)["_kinestream_flushes"] = True
    popen_fork.Popen._send_signal = flush_and_signal
