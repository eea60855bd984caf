"""Many test jobs import torch. Collecting its objects would take half of their time."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
