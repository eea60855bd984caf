"""Collections take a third of the time that importing torch does, and many test jobs import it."""

import gc

gc.set_threshold(200_000)
