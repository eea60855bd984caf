"""Which step of an hour keeps its exact activities."""

import pytest
from kinestream.sinks.store.keeping import TypicalSteps
from kinestream.stream.model.digest import Step


@pytest.mark.parametrize(("observed", "chosen"), [({1, 2, 3, 4, 5}, 3), ({1, 4}, 4), (set(), 3)])
def test_it_is_the_nearest_to_the_median_of_those_whose_ops_were_observed(observed, chosen):
    steps = [
        Step(number, 10 * number, 11 * number, {}, False, op_coverage=float(number in observed))
        for number in range(1, 6)
    ]
    assert TypicalSteps().add(steps, final=True).number == chosen
