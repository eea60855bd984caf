"""A simulated clock that steps and a simulated disk that fills, for the soak and the tests."""

import struct
import time
from pathlib import Path

from .load import compile_c


class Machine:
    """What the processes that run with `environment` believe of the clock and the disk."""

    def __init__(self, folder: Path) -> None:
        library, self._path = compile_c("faults", folder), folder / "faults"
        self._path.write_bytes(bytes(24))
        self.offset_s = 0
        self.environment = {"LD_PRELOAD": library, "KINESTREAM_SOAK_FAULTS": str(self._path)}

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
