from dataclasses import replace
from pathlib import Path

import click

from ...stream.config.key_values import ConfigError
from ...stream.config.selection import Selection
from ...stream.config.settings import Config
from ...stream.config.values import parse_number
from ..flags import PATH, json_option, options_named, parsed, selection_options, top_option
from ..inputs import study
from ..report.documents import diff_of
from ..report.printing import diff_parts, print_json, print_parts


@click.command()
@click.argument("before", type=PATH)
@click.argument("after", type=PATH, required=False)
@click.option(
    "--fail-over",
    callback=parsed(lambda text: parse_number(text.removesuffix("%"))),
    metavar="PERCENT",
    help="Exit with 1 if step or GPU time grew by more than this.",
)
@selection_options()
@selection_options("before")
@selection_options("after")
@top_option
@json_option
@options_named("reserve_mb")
def diff(
    config: Config,
    before: Path,
    after: Path | None,
    fail_over: float | None,
    selection: Selection,
    before_selection: Selection,
    after_selection: Selection,
    top: int,
    as_json: bool,
) -> int:
    """Rank what changed per step, by kernel and op, from BEFORE to AFTER.

    Without AFTER, it compares two selections of BEFORE.
    """
    if after is None and before_selection == after_selection:
        raise ConfigError("give AFTER, or two selections, as in --before-run 1 --after-run 2")
    studies = []
    for path, own in ((before, before_selection), (after or before, after_selection)):
        given = {name: value for name, value in vars(own).items() if value is not None}
        studies.append(study(config, [path], replace(selection, **given), by_step=True))
    document = diff_of(studies[0], studies[1], fail_over, top)
    if as_json:
        print_json(document)
    else:
        print_parts(document, diff_parts(document))
    return int(bool(document["exceeded"]))
