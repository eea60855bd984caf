import sys

import click

from ...stream.config.settings import Config
from ..diagnosis import diagnose
from ..flags import agent_options
from ..measure.table import print_measurements


@click.command()
@click.option("--build", is_flag=True, help="Compile the PyTorch observer now, into the cache.")
@click.option("--measure", is_flag=True, help="Measure what profiling costs here, with CUPTI.")
@click.option("--python", default=sys.executable, metavar="PATH", help="The job's Python. [ours]")
@agent_options
def doctor(config: Config, build: bool, measure: bool, python: str) -> int:
    """Say what works on this machine, and the fix for what does not."""
    return print_measurements(python) if measure else diagnose(config, python, build)
