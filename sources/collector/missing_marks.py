"""Reports the functions of --span and --step that no process of a job has found, or called."""

from collections.abc import Iterable, Mapping

import trio

from ...stream.runtime.observers import Observers
from .job.targets import UNCALLED

PATIENCE_SECONDS = 300.0
_MOST_NAMES = 4096
_NOT_IMPORTED = "no Python process has imported its module"
_NO_CALL = (
    "no call of it was recorded{}. Calls are missed inside torch.compile, and before Python 3.12 "
    "through a reference that was taken before it was marked, as by a web framework's decorator"
)


class MissingMarks:
    """By launch and name. Another process may yet have a name that one lacks."""

    def __init__(self, given: Iterable[str], observers: Observers) -> None:
        self._observers = observers
        # Why it is missing, or nothing once that is settled; and since when.
        self._names: dict[tuple[str, str], tuple[str, float | None]] = {
            ("", name): (_NOT_IMPORTED, None) for name in given
        }

    def learn(self, facts: Mapping[str, str]) -> None:
        launch, now = facts.get("KINESTREAM_LAUNCH", ""), trio.current_time()
        given = ",".join(facts.get(f"KINESTREAM_{sort}", "") for sort in ("SPAN", "STEP"))
        for name in given.replace(",", " ").split():
            problem, since = self._names.get((launch, name), (_NOT_IMPORTED, None))
            self._names[launch, name] = problem, since or now
        for key, value in facts.items():
            name, _, problem = value.partition(" ")
            if key.startswith("mark.") and self._names.get((launch, name), ("",))[0]:
                self._names[launch, name] = problem, now
                if problem not in ("", UNCALLED) and not name.startswith("__main__:"):
                    self._report((launch, name))
        for oldest in list(self._names)[:-_MOST_NAMES]:
            del self._names[oldest]

    async def run(self) -> None:
        while True:
            await trio.sleep(PATIENCE_SECONDS / 10)
            for key, (_, since) in list(self._names.items()):
                if since and trio.current_time() > since + PATIENCE_SECONDS:
                    self._report(key, " so far")

    def finish(self) -> None:
        for key in self._names:
            self._report(key)

    def _report(self, key: tuple[str, str], when: str = "") -> None:
        if problem := self._names[key][0]:
            self._names[key] = "", None
            text = f"was not marked{when}: {problem}"
            if problem == UNCALLED:
                text = f"was marked, but {_NO_CALL.format(when)}"
            self._observers.log(f"{key[1]} {text}", "warning")
