"""An observer that makes its agent give every process to a worker, however light it is."""

from kinestream.stream.runtime.workers import balance, pool


def observer(*_):
    """Being imported is all that it needs."""


def to_the_first_worker(_self, _load, processes, most_workers, _is_crowded):
    at_home = [key for key, (place, _) in processes.items() if place == balance.HOME]
    return dict.fromkeys(at_home, 1) if most_workers else {}


balance.Balance.moves = to_the_first_worker
pool.PERIOD_SECONDS = 0.1
