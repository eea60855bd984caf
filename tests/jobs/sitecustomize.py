"""Many test jobs import torch. This lets them end soon, and safely."""

import atexit
import gc
import os
import sys
import time


def _autograd_is_busy():
    for thread in os.listdir("/proc/self/task"):
        try:
            with open(f"/proc/self/task/{thread}/stat", "rb") as stat:
                name, _, state = stat.read().rpartition(b") ")
        except OSError:  # it has ended
            continue
        if b"(pt_autograd" in name and not state.startswith(b"S"):
            return True
    return False


@atexit.register
def _wait_for_autograd():
    """PyTorch aborts if autograd's thread frees the last backward pass while Python shuts down."""
    while "torch" in sys.modules and _autograd_is_busy():
        time.sleep(0.001)


# Collecting torch's objects would take half of a job's time.
gc.set_threshold(200_000)
atexit.register(gc.freeze)
