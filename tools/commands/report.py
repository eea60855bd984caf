from pathlib import Path

import click

from ...stream.config.selection import Selection
from ...stream.config.settings import Config
from ..flags import PATH, json_option, options_named, selection_options, top_option
from ..inputs import study
from ..report.documents import report_of
from ..report.printing import print_json, print_parts, report_parts


@click.command()
@click.argument("paths", nargs=-1, required=True, type=PATH)
@selection_options()
@top_option
@json_option
@options_named("hang_seconds", "slow_step_factor", "reserve_mb")
def report(
    config: Config, paths: tuple[Path, ...], selection: Selection, top: int, as_json: bool
) -> int:
    """Say where the time went in trace files or folders, or in a part of them."""
    document = report_of(study(config, paths, selection), top)
    if as_json:
        print_json(document)
    else:
        print_parts(document, report_parts(document, top))
    return 0
