from dataclasses import replace
from pathlib import Path

import click

from ...stream.config.capture_request import Request, parse_request, parse_seconds
from ...stream.config.key_values import ConfigError, read_entries
from ...stream.runtime.observers import say
from ..client.capturing import save_capture
from ..flags import parsed_option, token_option, url_argument


@click.command()
@url_argument
@parsed_option("--last", "S", parse_seconds, "Save the last S seconds, from the flight recorder.")
@parsed_option("--next", "S", parse_seconds, "Save the next S seconds.")
@click.option(
    "--config", type=Path, metavar="FILE", help="Save what Kineto's KEY=VALUE keys ask for."
)
@click.option("-o", "--output", type=Path, metavar="DIR", help="Where the files go.")
@token_option
def capture(
    url: str,
    last: float | None,
    next: float | None,
    config: Path | None,
    output: Path | None,
    token: str | None,
) -> int:
    """Save a window from a running agent, and print the paths of its files."""
    if [last, next, config].count(None) != 2:
        raise ConfigError("give one of --last, --next and --config")
    request = Request(seconds=next)
    if config:
        request = parse_request(read_entries(config), lambda text: say(f"warning: {text}"))
        if request == Request():
            say(f"warning: {config} asks for nothing, so the next 0.5 s are saved")
    if output:
        request = replace(request, log_file=None)
    if not (folder := output or (request.log_file and request.log_file.parent)):
        raise ConfigError("give a folder with -o")
    return save_capture(url, token, folder, request, last)
