import os
from pathlib import Path

import pytest

from tests.support import JOBS

CUDA_JOBS = Path(__file__).with_name("jobs")
IMPORTABLE = os.pathsep.join(map(str, (CUDA_JOBS, JOBS)))


@pytest.fixture
def on_cuda(on_cuda):
    """Its script can import the modules in jobs/ too."""
    return lambda *arguments, **env: on_cuda(*arguments, PYTHONPATH=IMPORTABLE, **env)
