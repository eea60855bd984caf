"""Jobs that crash and hang in NCCL, on the simulated GPU."""

import pytest

from tests.planted_stops import check_stops

from .conftest import IMPORTABLE


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("shape", "culprit"), [("mesh", 1), ("pipeline", 2)])
def test_each_fault_names_its_rank_live_later_and_on_a_hub(
    kinestream, report_on, broker, cuda_build, shape, culprit
):
    env = {"DEVICE": "cuda", "LD_LIBRARY_PATH": cuda_build.driver, "PYTHONPATH": IMPORTABLE}
    check_stops(kinestream, report_on, broker(), cuda_build.python, shape, culprit, **env)
