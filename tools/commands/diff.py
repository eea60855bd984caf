from pathlib import Path

import click

from ...stream.config.settings import Config
from ...stream.config.values import parse_number
from ..flags import PATH, json_option, options_named, parsed, top_option
from ..report.printing import print_diff


@click.command()
@click.argument("before", type=PATH)
@click.argument("after", type=PATH)
@click.option(
    "--fail-over",
    callback=parsed(lambda text: parse_number(text.removesuffix("%"))),
    metavar="PERCENT",
    help="Exit with 1 if step or GPU time grew by more than this.",
)
@top_option
@json_option
@options_named("reserve_mb")
def diff(
    config: Config, before: Path, after: Path, fail_over: float | None, top: int, as_json: bool
) -> int:
    """Rank what changed per step, by kernel and op, from trace BEFORE to trace AFTER."""
    return print_diff(config, before, after, fail_over, top, as_json)
