"""How many planted faults are found in a simulated day, and how many alarms are false."""

import os
import secrets
import sys
from pathlib import Path
from subprocess import PIPE, Popen

import msgspec

from .alarms.days import DAYS
from .figures import show
from .programs import RELEASE, release


class _Score(msgspec.Struct):
    planted: dict[str, int]
    missed: dict[str, int]
    false_alarms: list[str]

    @property
    def found_percent(self) -> float:
        return 100 - 100 * sum(self.missed.values()) / sum(self.planted.values())


def _start(python: str, day: str, seed: int) -> Popen[bytes]:
    command = [python, "-m", "alarms.days", day, str(seed)]
    return Popen(command, stdout=PIPE, cwd=Path(__file__).parent)


def alarm_rates() -> None:
    """The seed is new each time, so nothing can have been tuned on it. ALARM_SEED repeats one."""
    seed = int(os.environ.get("ALARM_SEED") or secrets.randbelow(10**9))
    pythons = sys.executable, str(Path(release()[0]).with_name("python"))
    print(f"The days are simulated, with the seed {seed}.")
    for day in DAYS:
        runs = [_start(python, day, seed) for python in pythons]
        ours, old = (msgspec.json.decode(run.communicate()[0], type=_Score) for run in runs)
        note = f"of {sum(ours.planted.values())}; missed: {ours.missed or 'none'}"
        peer = RELEASE, old.found_percent
        show(f"{day}: planted faults found", ours.found_percent, "%", peer, at_least=95, note=note)
        note = f"{RELEASE} has {len(old.false_alarms):,}"
        show(f"{day}: false alarms", len(ours.false_alarms), "a day", at_most=5, note=note)
        for text in ours.false_alarms[:10]:
            print(f"    {text}")
