"""Hides the secrets in our own command line, which `ps` shows to every user of the machine."""

import contextlib
import os
from pathlib import Path

from ..sources.collector.procfs import stat_fields
from ..stream.model.redaction import REDACTED, redact_arguments

_ARG_START = 45  # among the fields from the state on; see proc(5)


def hide_secrets_from_ps() -> None:
    """Python has its own copy of the arguments, and keeps them whole."""
    with contextlib.suppress(OSError, IndexError):
        line = Path("/proc/self/cmdline").read_bytes()
        words = os.fsdecode(line).split("\0")[:-1]
        if (clean := redact_arguments(words)) != words:
            shown = os.fsencode("\0".join(clean).replace(REDACTED, "*"))
            start = int(stat_fields(os.getpid())[_ARG_START])
            with open("/proc/self/mem", "r+b", buffering=0) as memory:
                os.pwrite(memory.fileno(), shown[: len(line) - 1].ljust(len(line), b"\0"), start)
