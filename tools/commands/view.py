from pathlib import Path

import click

from ...stream.config.settings import Config
from ..flags import PATH, options_named
from ..view import viewer


@click.command()
@click.argument("paths", metavar="DIR...", nargs=-1, required=True, type=PATH)
@options_named("listen", "token", "allow_host", "allow_origin", "reserve_mb")
def view(config: Config, paths: tuple[Path, ...]) -> int:
    """Open the page on the history in DIR, with no agent."""
    return viewer.view(config, paths)
