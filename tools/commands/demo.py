import os
import sys

import click

from ...sources.collector.injection import without_injection
from ...sources.gpu.cuda_probe import probe
from ...stream.config.settings import ONE_BLAS_THREAD, Config
from ...stream.config.values import parse_number
from ..flags import agent_options, parsed_option
from ..run.launcher import run_job


@click.command()
@parsed_option("--seconds", "S", parse_number, "How long to run.", default=60)
@click.option("--simulated", is_flag=True, help="Simulate the GPU even if there is one.")
@agent_options
def demo(config: Config, seconds: float, simulated: bool) -> int:
    """Run a bundled workload; on a machine with no GPU, a simulated one."""
    if not simulated and probe(without_injection(os.environ)).devices:
        workload = "kinestream.tools.demo.gpu_workload"
        return run_job(config, [sys.executable, "-P", "-m", workload, str(seconds)])
    os.environ.update(ONE_BLAS_THREAD)
    from ..demo.simulated import simulate

    return simulate(config, seconds)
