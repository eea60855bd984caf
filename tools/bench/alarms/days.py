"""Usage: python -m alarms.days DAY SEED [HOURS FAULTS], in the folder above. Prints JSON."""

import sys
from collections.abc import Callable

import msgspec

from .player import Day, Score
from .serving import engine, requests
from .training import Training

# Each with its ranks.
DAYS: dict[str, tuple[Callable[[Day], Score], int]] = {
    "training": (lambda day: Training(day).run(), 2),
    "requests": (requests, 1),
    "engine": (engine, 1),
}


def play(name: str, seed: int, hours: float = 24, faults: int = 60) -> Score:
    run, ranks = DAYS[name]
    return run(Day(seed, ranks, hours, faults))


if __name__ == "__main__":
    print(msgspec.json.encode(play(sys.argv[1], *map(int, sys.argv[2:]))).decode())
