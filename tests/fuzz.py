"""`make fuzz`: the tests marked `fuzz`, with random examples, under caps on memory and time.

Usage: python -m tests.fuzz [MINUTES]. Add each find to its test as an `@example`.
"""

import resource
import subprocess
import sys
import time

MEMORY_BYTES = 2 << 30

resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
deadline = time.monotonic() + 60 * float(sys.argv[1] if sys.argv[1:] else 5)
options = "-q", "--tb=short", "--hypothesis-profile=fuzz", "-mfuzz"
command = [sys.executable, "-m", "pytest", *options]
while not (status := subprocess.run(command).returncode) and time.monotonic() < deadline:
    pass
sys.exit(status)
