import click

from ...stream.config.values import parse_number
from ..client.top_screen import show_top
from ..flags import parsed, token_option, url_argument


@click.command()
@url_argument
@click.option(
    "--seconds",
    default="10",
    callback=parsed(parse_number, 0.001, 1e8),
    metavar="S",
    help="Sum up the last S seconds. [10]",
)
@click.option("--once", is_flag=True, help="Print one table and exit, as with no terminal.")
@token_option
def top(url: str, seconds: float, once: bool, token: str | None) -> int:
    """Show a running agent's answers as a live table."""
    return show_top(url, token, seconds, once)
