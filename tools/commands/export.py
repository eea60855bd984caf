from pathlib import Path

import click

from ...stream.config.selection import Selection
from ...stream.config.settings import Config
from .. import exporting
from ..flags import PATH, options_named, selection_options


@click.command()
@click.argument("paths", metavar="DIR...", nargs=-1, required=True, type=PATH)
@click.option(
    "-o",
    "--output",
    required=True,
    type=Path,
    metavar="OUT",
    help="A folder, or one file if it ends in .json or .json.gz.",
)
@selection_options()
@options_named("roll_mb", "reserve_mb")
def export(config: Config, paths: tuple[Path, ...], output: Path, selection: Selection) -> int:
    """Write Chrome traces from the store in DIR."""
    return exporting.export(config, paths, selection, output)
