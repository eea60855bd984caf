import click

from ...stream.config.values import parse_number
from ..client.top_screen import show_top
from ..flags import parsed_option, token_option, url_argument


def _parse_seconds(text: str) -> float:
    return parse_number(text, 0.001, 1e8)


@click.command()
@url_argument
@parsed_option("--seconds", "S", _parse_seconds, "Sum up the last S seconds.", default=10)
@click.option("--once", is_flag=True, help="Print one table and exit, as with no terminal.")
@token_option
def top(url: str, seconds: float, once: bool, token: str | None) -> int:
    """Show a running agent's answers as a live table."""
    return show_top(url, token, seconds, once)
