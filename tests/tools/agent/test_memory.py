"""An agent becomes small again after a busy time."""

import contextvars

import numpy as np
import trio
import trio.testing
from kinestream.stream.columns.region import use_region
from kinestream.stream.runtime.usage import resident_bytes
from kinestream.tools.agent.memory import return_freed_memory

MB = 1 << 20


def test_freed_arrays_are_kept_for_the_next_ones_and_given_back_in_time():
    async def main():
        arrays = [np.ones(MB, np.uint8) for _ in range(200)]
        last, full_bytes = arrays[-1], resident_bytes()
        del arrays
        assert resident_bytes() > full_bytes - 20 * MB
        with trio.move_on_after(60):
            await return_freed_memory()
        assert resident_bytes() < full_bytes - 150 * MB and last.all()

    def run():
        use_region()
        trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))

    contextvars.copy_context().run(run)
