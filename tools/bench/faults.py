"""The soak's troubles: a clock that steps, a full disk, and clients that read nothing."""

import json
import socket
import struct
import subprocess
import time
from pathlib import Path
from urllib.parse import urlsplit

from .clients import FOLLOWING
from .harness import Served

_UPGRADE = (
    "GET /{} HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)


class Machine:
    """What the processes that run with `environment` believe of the clock and the disk."""

    def __init__(self, folder: Path) -> None:
        library, self._path = folder / "faults.so", folder / "faults"
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
        self._path.write_bytes(bytes(24))
        self.offset_s = 0
        self.environment = {"LD_PRELOAD": str(library), "KINESTREAM_SOAK_FAULTS": str(self._path)}

    def _set(self, at: int, value: int) -> None:
        with self._path.open("r+b") as file:
            file.seek(at)
            file.write(struct.pack("q", value))

    def step_clock(self, seconds: int) -> None:
        self.offset_s += seconds
        self._set(0, self.offset_s)

    def set_disk(self, is_full: bool = False, is_frozen: bool = False) -> None:
        self._set(8, is_full)
        self._set(16, is_frozen)

    def fill_disk(self, seconds: float) -> None:
        self.set_disk(is_full=True)
        time.sleep(seconds)
        self.set_disk()


def _ask(agent: Served, request: str) -> socket.socket:
    raw = socket.socket()
    raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    raw.connect(("127.0.0.1", urlsplit(agent.url).port))
    raw.sendall(request.encode())
    return raw


def stalled_viewer(agent: Served, route: str) -> socket.socket:
    """It asks for a view, and never reads."""
    raw, request = _ask(agent, _UPGRADE.format(route)), json.dumps(FOLLOWING[0]).encode()
    raw.recv(12)
    raw.sendall(bytes([0x81, 0x80 | len(request), 0, 0, 0, 0]) + request)
    return raw


def stalled_request(agent: Served, path: str) -> tuple[int, socket.socket]:
    """It reads the status of the response, and no more."""
    raw = _ask(agent, f"GET /{path} HTTP/1.1\r\nHost: localhost\r\n\r\n")
    return int(raw.recv(12, socket.MSG_WAITALL)[9:]), raw
