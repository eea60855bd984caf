import click

from ..client.remote import set_paused
from ..flags import token_option, url_argument


@click.command()
@url_argument
@token_option
def pause(url: str, token: str | None) -> None:
    """Stop collecting in the job of a running agent."""
    set_paused(url, token, True)
