"""Where notifications go, and where their links lead."""

import base64
import re
from dataclasses import dataclass, field
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

WEBHOOK_VARIABLE = "KINESTREAM_NOTIFY"
_HOST = r"[\w-]{1,63}(\.[\w-]{1,63})*\.?|[0-9a-f.]*:[0-9a-f:.]+"


@dataclass(frozen=True)
class Webhook:
    """All of it is a secret, also the host, so it prints as nothing."""

    url: str = field(repr=False)  # without a user and a password
    authorization: str | None = field(default=None, repr=False)


def _http_url(text: str) -> SplitResult:
    try:
        url = urlsplit(text := text.strip())
        is_valid = url.scheme in ("http", "https") and url.port != 0
    except ValueError:  # whose message would repeat a part of it
        is_valid = False
    if not is_valid or not re.fullmatch(_HOST, url.hostname or ""):
        raise ValueError("is not a URL that begins with https:// or http:// and a host")
    if not re.fullmatch(r"[!-~]+", text) or "#" in text:
        raise ValueError("has a space, a # or another character that must be percent-encoded")
    return url


def parse_webhook(text: str) -> Webhook:
    url = _http_url(text)
    credentials, _, host = url.netloc.rpartition("@")
    pair = unquote_to_bytes(credentials if ":" in credentials else f"{credentials}:")
    authorization = f"Basic {base64.b64encode(pair).decode()}" if credentials else None
    return Webhook(url._replace(netloc=host).geturl(), authorization)


def parse_page_url(text: str) -> str:
    url = _http_url(text)
    if url.query or "@" in url.netloc:
        raise ValueError("has a query or a user, and a link must carry no secret")
    if len(text) > 256 or re.search("[<>|]", text):
        raise ValueError("is over 256 characters, or has one that must be percent-encoded")
    return url.geturl().rstrip("/") + "/"
