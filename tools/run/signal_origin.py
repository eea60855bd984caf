"""Tells a signal sent to our whole process group from one sent to us alone.

The job has had the first sort already, and a second Ctrl-C would cut its clean-up short. Linux
does not say how a signal was addressed, so an idle `cat` sits in the group with the same signals
blocked: one that is pending there went to everyone.
"""

import re
import signal
import subprocess
import time
from pathlib import Path

_SI_KERNEL = 0x80  # from the terminal
# systemd and Slurm signal each process in turn.
_SPREAD_SECONDS = 0.05


class SignalOrigin:
    """Make it while the signals of interest are blocked."""

    def __init__(self) -> None:
        self._cat = self._start()

    @staticmethod
    def _start() -> subprocess.Popen[bytes] | None:
        try:
            quiet = subprocess.DEVNULL
            return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
        except OSError:
            return None

    def _pending(self) -> int | None:
        try:
            status = Path(f"/proc/{self._cat.pid}/status").read_text() if self._cat else ""
        except OSError:
            return None
        found = re.search(r"^ShdPnd:\s*(\w+)", status, re.MULTILINE)
        return int(found[1], 16) if found else None

    def went_to_group(self, received: signal.struct_siginfo) -> bool:
        time.sleep(_SPREAD_SECONDS)
        if (pending := self._pending()) is None:
            return received.si_code == _SI_KERNEL
        if not pending >> (received.si_signo - 1) & 1:
            return False
        # A pending signal cannot be cleared from outside, so a fresh `cat` takes over, once
        # we have no other signal left to ask this one about.
        if not any(pending >> (number - 1) & 1 for number in signal.sigpending()):
            self.close()
            self._cat = self._start()
        return True

    def close(self) -> None:
        if self._cat:
            with self._cat:
                self._cat.kill()
