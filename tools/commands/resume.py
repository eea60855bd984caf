import click

from ..client.remote import set_paused
from ..flags import token_option, url_argument


@click.command()
@url_argument
@token_option
def resume(url: str, token: str | None) -> None:
    """Collect again after a pause."""
    set_paused(url, token, False)
