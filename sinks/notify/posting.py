"""One try to post a message. No failure's text repeats the URL, or what the receiver has said."""

import contextlib
import os
import re
import socket
import ssl
import urllib.request
from http.client import HTTPConnection, HTTPResponse, responses
from typing import Any, NamedTuple
from urllib.error import URLError
from urllib.parse import urlsplit

import trio

from ...stream.config.settings import is_loopback
from ...stream.config.webhook import Webhook

TRY_SECONDS = 10.0


class Failure(NamedTuple):
    reason: str
    may_pass: bool = True
    retry_after_s: int = 0


class _Handler(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    """Hands out its connection, so that another thread can end it."""

    def __init__(self, opened: list[HTTPConnection]) -> None:
        super().__init__()
        self._opened = opened

    def do_open(self, http_class: Any, req: urllib.request.Request, **more: Any) -> HTTPResponse:
        def connect(*arguments: Any, **keywords: Any) -> HTTPConnection:
            self._opened.append(http_class(*arguments, **keywords))
            return self._opened[-1]

        return super().do_open(connect, req, **more)


async def post(webhook: Webhook, body: bytes, threads: trio.CapacityLimiter) -> Failure | None:
    opened: list[HTTPConnection] = []
    try:
        with trio.fail_after(TRY_SECONDS):
            return await trio.to_thread.run_sync(
                _post, webhook, body, opened, limiter=threads, abandon_on_cancel=True
            )
    except Exception as error:
        return _failure_of(error.reason if isinstance(error, URLError) else error)
    finally:
        # A socket's timeout starts anew with each byte, so a trickle would keep the thread.
        for sock in filter(None, [connection.sock for connection in opened]):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)  # TLS's own would first turn TLS off


def _post(webhook: Webhook, body: bytes, opened: list[HTTPConnection]) -> Failure | None:
    headers = {"Content-Type": "application/json", "User-Agent": "kinestream"}
    if webhook.authorization:
        headers["Authorization"] = webhook.authorization
    # With only these handlers, it follows no redirect, which would turn the POST into a GET.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(_Handler(opened))
    if not is_loopback(urlsplit(webhook.url).hostname or ""):
        opener.add_handler(urllib.request.ProxyHandler())
    request = urllib.request.Request(webhook.url, body, headers)
    with opener.open(request, timeout=TRY_SECONDS) as reply:
        status, retry_after = reply.status, reply.headers.get("Retry-After", "").strip()
    if 200 <= status < 300:
        return None
    reason = f"it answered {status} {responses.get(status, '')}".strip()
    reason += ", and no redirect is followed" * (300 <= status < 400)
    seconds = int(retry_after) if re.fullmatch("[0-9]{1,9}", retry_after) else 0
    return Failure(reason, status in (408, 429) or status >= 500, seconds)


def _failure_of(error: object) -> Failure:
    match error:
        case trio.TooSlowError() | TimeoutError():
            return Failure(f"it did not answer within {TRY_SECONDS:g} s")
        case ssl.SSLCertVerificationError():
            return Failure("its certificate is not trusted; see SSL_CERT_FILE", may_pass=False)
        case ssl.SSLError():
            return Failure("TLS failed")
        case socket.gaierror():
            return Failure("its host's name, or its proxy's, was not found")
        case OSError(errno=int(number)):
            return Failure(os.strerror(number))
        case _:
            return Failure("it gave no HTTP answer, or a proxy refused")
