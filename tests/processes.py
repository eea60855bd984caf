"""The fixtures that start programs. The GPU kit has these, and none of conftest.py."""

import os

import pytest

from .support import KINESTREAM, ROOT, Command

for name in [name for name in os.environ if name.startswith("KINESTREAM_")]:
    del os.environ[name]
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or hundreds of processes compile us anew
os.environ.pop("PYTHONUNBUFFERED", None)  # it splits a line into writes, and hides a missing flush
# On shared cores PyTorch's threads spin for one another, and a step of 5 ms takes 400.
os.environ["OMP_WAIT_POLICY"] = "passive"
os.environ["KINESTREAM_CACHE_DIR"] = str(ROOT / "build" / "cache")
# One long window, so that no result depends on where the wall clock's half minute falls.
DEFAULTS = {"KINESTREAM_LISTEN": "127.0.0.1:0", "KINESTREAM_ROLL_SECONDS": 10**7}


@pytest.fixture
def start(tmp_path):
    """Start any program in the test's folder. Whatever still runs at the end is killed."""
    started = []

    def start(*arguments, **env):
        started.append(Command(arguments, tmp_path, DEFAULTS | env))
        return started[-1]

    yield start
    for command in started:
        command.kill()


@pytest.fixture
def kinestream(start):
    return lambda *arguments, **env: start(KINESTREAM, *arguments, **env)
