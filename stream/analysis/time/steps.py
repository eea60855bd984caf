"""Steps, once the GPU has done their work."""

from typing import NamedTuple

from ...model.digest import Step
from ...model.tally import Tally


class SlowStep(NamedTuple):
    step: Step  # with the split of its busiest GPU, since several add up to more than the step
    usual_ns: int
    idle: Tally  # of that GPU, by cause
    done_ns: int  # when the GPU had finished its work
