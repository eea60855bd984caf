from dataclasses import replace
from pathlib import Path

import click
from rich.console import Group

from ...stream.config.key_values import ConfigError
from ...stream.config.selection import Selection
from ...stream.config.settings import Config
from ...stream.config.values import parse_number
from ...stream.results.encoding import json_text
from ..flags import PATH, json_option, options_named, parsed_option, selection_options, top_option
from ..inputs import study
from ..report.comparison import diff_of
from ..report.diff_lines import diff_parts, verdict_lines
from ..report.markdown import markdown_of
from ..report.printing import print_parts


@click.command()
@click.argument("before", type=PATH)
@click.argument("after", type=PATH, required=False)
@parsed_option(
    "--fail-over",
    "PERCENT",
    lambda text: parse_number(text.removesuffix("%")),
    "Exit with 1 if step or GPU time grew by more than this, or cannot be compared.",
)
@selection_options()
@selection_options("before")
@selection_options("after")
@top_option
@json_option
@click.option("--markdown", is_flag=True, help="Print Markdown, for a comment on a pull request.")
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
    markdown: bool,
) -> int:
    """Say how the steps changed, and why, from BEFORE to AFTER.

    Without AFTER, it compares two selections of BEFORE.
    """
    if after is None and before_selection == after_selection:
        raise ConfigError("give AFTER, or two selections, as in --before-run 1 --after-run 2")
    if as_json and markdown:
        raise ConfigError("give --json or --markdown, not both")
    studies = []
    for path, own in ((before, before_selection), (after or before, after_selection)):
        given = {name: value for name, value in vars(own).items() if value not in (None, ())}
        studies.append(study(config, [path], replace(selection, **given), by_step=True))
    document = diff_of(studies[0], studies[1], fail_over, top)
    verdict = [Group(*lines)] if (lines := verdict_lines(document)) else []
    if as_json:
        print(json_text(document))
    elif markdown:
        simulated = ["The GPU activity is simulated."] * document.simulated
        print(markdown_of([*verdict, *simulated, *diff_parts(document)]))
    else:
        print_parts([*diff_parts(document), *verdict], document.simulated)
    return int(fail_over is not None and document.verdict != "pass")
