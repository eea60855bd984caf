from pathlib import Path

import click

from ...stream.config.settings import Config
from ..flags import PATH, json_option, options_named, top_option
from ..report.printing import print_report


@click.command()
@click.argument("paths", nargs=-1, required=True, type=PATH)
@top_option
@json_option
@options_named("hang_seconds", "slow_step_factor", "reserve_mb")
def report(config: Config, paths: tuple[Path, ...], top: int, as_json: bool) -> int:
    """Say where the time went in trace files or folders."""
    return print_report(config, paths, top, as_json)
