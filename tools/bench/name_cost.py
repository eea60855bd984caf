"""What an annotation costs the agent when its name is new, against one whose name it knows.

Run as a module, this is the job. Each line of input names a method, as for load.py.
"""

import json  # this runs as the job
import os
import sys
import time
import uuid
from collections.abc import Callable
from ctypes import c_int64

from .agents import served
from .figures import show
from .load import STEP_NS, Load, Made

_LETTERS = str.maketrans("0123456789", "ghijklmnop")
FORMS: dict[str, Callable[[int], str]] = {
    "a number": lambda number: f"request {number}",
    "a UUID": lambda number: f"chat-{uuid.UUID(int=number * 0x9E3779B97F4A7C15**2 % 2**128)}",
    "a path": lambda number: f"GET /data/{str(number % 997).translate(_LETTERS)}/{number}.jpg",
    "no digits": lambda number: f"user {number}".translate(_LETTERS),
    "1,000 characters": lambda number: f"{number} {'select name from users ' * 43}",
}
_KNOWN = 8  # names
_JOB = [sys.executable, "-m", __spec__.name]


class _Server(Load):
    def serve(self, form: int, rate: int, seconds: int, is_fresh: bool, launches: bool) -> Made:
        name_of, each, began_ns = [*FORMS.values()][form], rate * STEP_NS // 10**9, time.time_ns()
        for turn in range(turns := seconds * 10**9 // STEP_NS):
            for _ in range(each):
                number = next(self._serials)
                name = name_of(number if is_fresh else number % _KNOWN).encode()
                self._collector.ks_annotate(name, None)
                if launches:
                    self._gpu.standin_launch(b"gemm", 7, c_int64(2000))
                self._collector.ks_end(name)
            time.sleep(max(began_ns + (turn + 1) * STEP_NS - time.time_ns(), 0) / 1e9)
        self._gpu.standin_wait()
        self._collector.ks_flush()
        return Made(turns * each)


def _cost_ns(seconds: int, **load: int) -> float:
    """For each annotation, with its launch and its kernel if it has those."""
    library = os.environ["BENCH_LIBCUPTI"]
    with served() as agent, agent.attach(_JOB, KINESTREAM_LIBCUPTI=library):
        agent.cost_ns("serve", seconds=3, **load)  # the first few thousand names are spared nothing
        return agent.cost_ns("serve", seconds=seconds, **load)


def name_cost(seconds: int = 6) -> None:
    for rate, launches in ((2_000, True), (40_000, False)):
        for number, form in enumerate(FORMS):
            load = {"form": number, "rate": rate, "launches": launches}
            known_ns, unseen_ns = (_cost_ns(seconds, is_fresh=new, **load) for new in (False, True))
            measure = f"{rate:,} spans/s{' with a kernel' * launches}, unseen names: {form}"
            show(measure, unseen_ns, "ns", ("known names", known_ns))


if __name__ == "__main__":
    server = _Server()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(server, method)(**arguments)), flush=True)
