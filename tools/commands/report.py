from pathlib import Path

import click

from ...stream.config.selection import Selection
from ...stream.config.settings import Config
from ..flags import PATH, json_option, options_named, selection_options, top_option
from ..inputs import study
from ..report.documents import report_of
from ..report.printing import print_json, print_parts, report_parts
from ..report.speedscope import check_not_an_input, write_speedscope


@click.command()
@click.argument("paths", nargs=-1, required=True, type=PATH)
@selection_options()
@top_option
@json_option
@click.option("--flame", type=PATH, metavar="FILE", help="Also write flame graphs for speedscope.")
@options_named("hang_seconds", "slow_step_factor", "reserve_mb")
def report(
    config: Config,
    paths: tuple[Path, ...],
    selection: Selection,
    top: int,
    as_json: bool,
    flame: Path | None,
) -> int:
    """Say where the time went in trace files or folders, or in a part of them."""
    if flame:
        check_not_an_input(flame, paths)
    found = study(config, paths, selection, with_stacks=flame is not None)
    if flame:
        write_speedscope(found, flame)
    document = report_of(found, top)
    if as_json:
        print_json(document)
    else:
        print_parts(report_parts(document, top), document.simulated)
    return 0
