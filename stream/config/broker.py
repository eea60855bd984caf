"""Where a broker is, and the names used on it."""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from .values import parse_names

STREAM = "KINESTREAM"
EVERY_SUBJECT = "kinestream.>"
# Activities that a host dropped just before this message, for a hub that has had no earlier one.
DROPPED_HEADER = "Kinestream-Dropped"
_DEFAULT_PORT = 4222


@dataclass(frozen=True)
class Broker:
    """It prints without its credentials."""

    servers: tuple[str, ...]
    user: str | None = field(default=None, repr=False)  # a token, if there is no password
    password: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return ",".join(self.servers)

    def scrub(self, text: str) -> str:
        secret = self.password or self.user
        return text.replace(secret, "***") if secret else text


def parse_broker(text: str) -> Broker:
    """One URL, or with commas those of one cluster."""
    servers, user, password = [], None, None
    for part in re.split(r",\s*(?=\w+://)", text.strip()):
        try:
            url = urlsplit(part)
            host, port = url.hostname, url.port or _DEFAULT_PORT
        except ValueError:
            host = None
        if not host or url.scheme not in ("nats", "tls") or url.path.strip("/") or url.query:
            raise ValueError("is not nats://[USER:PASSWORD@]HOST[:PORT], or the same with tls://")
        if url.fragment or not re.fullmatch(r"[\w.:%-]+", host):
            raise ValueError("has a character that must be percent-encoded")
        servers.append(f"{url.scheme}://{f'[{host}]' if ':' in host else host}:{port}")
        if url.username:
            user, password = unquote(url.username), url.password and unquote(url.password)
    return Broker(tuple(servers), user, password)


def subject_of(job: str, host: str) -> str:
    tokens = (re.sub(r"[^A-Za-z0-9_-]", "_", name)[:128] or "default" for name in (job, host))
    return ".".join(["kinestream", *tokens])


def parse_subjects(text: str) -> tuple[str, ...]:
    subjects = parse_names(text)
    token = r"([A-Za-z0-9_-]+|\*)"
    if not all(re.fullmatch(rf"kinestream\.(>|{token}\.(>|{token}))", name) for name in subjects):
        raise ValueError("is not kinestream.JOB.HOST, where either may be *")
    return subjects
