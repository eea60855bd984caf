"""The collectors that have connected and wait for their turn."""

import contextlib
import errno
import itertools
import os
import resource
import select
import socket
import struct
import time
from collections import deque

from ...stream.model.losses import UNCOUNTED, Loss, merge_losses

MOST_SERVED = 1024
_MOST_DESCRIPTORS = 1 << 16
_SPARE_DESCRIPTORS = 256  # for py-spy, the store, the port and the rest of the agent
_DESCRIPTORS_FOR_EACH = 3  # its socket, and its trace files of two windows


def allow_many_files() -> int:
    """Raises this process's limit as far as it may, and returns how many we count on."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_DESCRIPTORS)), hard))
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _MOST_DESCRIPTORS)


class Backlog:
    """A short process has sent all and left long before its turn. Its socket keeps the data.

    Sockets wait here as far as there are descriptors, and beyond that in the kernel's queue.
    When that is full too, a process that exits is turned away, which is declared.
    """

    def __init__(self, listener: socket.socket) -> None:
        limit = allow_many_files()
        usable = limit - min(_SPARE_DESCRIPTORS, limit // 2)
        self.most_served = max(min(usable // _DESCRIPTORS_FOR_EACH, MOST_SERVED), 1)
        self._most_held = max(usable - self.most_served * _DESCRIPTORS_FOR_EACH, limit // 16)
        self._listener, self._held = listener, deque[socket.socket]()
        self._is_drained = False  # the kernel's queue was empty at the last look
        self._losses: tuple[Loss, ...] = ()
        self._had_room_ns = time.time_ns()
        with contextlib.suppress(OSError):  # jobs may have come before the agent was up
            self._had_room_ns = os.stat(listener.getsockname()).st_ctime_ns
        listener.setblocking(False)

    def __bool__(self) -> bool:
        return bool(self._held) or not self._is_drained

    @property
    def next_has_left(self) -> bool:
        hung_up = select.poll()
        for connection in itertools.islice(self._held, 1):
            hung_up.register(connection, select.POLLRDHUP)
        return bool(hung_up.poll(0))

    def next(self) -> socket.socket | None:
        return self._held.popleft() if self._held else None

    def fill(self) -> None:
        """Takes from the kernel's queue what there is room for."""
        self._is_drained = False
        if len(self._held) > self._most_held // 2:  # each check takes a place in that queue
            return
        self._check_room()
        while len(self._held) < self._most_held:
            try:
                connection, _ = self._listener.accept()
            except OSError as error:
                self._is_drained = error.errno in (errno.EAGAIN, errno.EINVAL)
                return
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("3i", credentials)[0] == os.getpid():
                connection.close()
            else:
                self._held.append(connection)

    def _check_room(self) -> None:
        """The queue gets shorter only when we accept, so if it has been full since, it still is."""
        now_ns = time.time_ns()
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(self._listener.getsockname()) == errno.EAGAIN:
                self.declare("backlog_full")
            else:
                self._had_room_ns = now_ns

    def declare(self, reason: str) -> None:
        now_ns = time.time_ns()
        loss = Loss("socket", reason, UNCOUNTED, min(self._had_room_ns, now_ns), now_ns)
        self._losses = merge_losses((*self._losses, loss))

    def take_losses(self) -> tuple[Loss, ...]:
        losses, self._losses = self._losses, ()
        return losses

    def close_to_newcomers(self) -> None:
        """Or a collector would connect again, and send to a queue that nobody reads."""
        self._check_room()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RD)
        self._is_drained = False
