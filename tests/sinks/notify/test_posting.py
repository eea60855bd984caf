"""One try, against a real receiver."""

import shutil
import ssl
import subprocess

import pytest
import trio
import trio.testing
from kinestream.sinks.notify import posting
from kinestream.sinks.notify.posting import Failure
from kinestream.stream.config.webhook import parse_webhook

from tests.support import PATIENCE_S, free_port, require

from .receiver import SECRET, Receiver


def post(url):
    return trio.run(posting.post, parse_webhook(url), b'{"text": "x"}', trio.CapacityLimiter(1))


def test_json_is_posted_with_the_urls_query_and_password_and_past_a_proxy(monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    with Receiver((204, {})) as receiver:
        assert post(receiver.url.replace("//", "//me:p%40ss@") + "\r\n") is None
    ((path, headers),) = receiver.requests
    assert (path, receiver.messages) == (f"/{SECRET}?a=1&b={SECRET}", [{"text": "x"}])
    assert headers["Content-Type"] == "application/json"
    assert headers["Authorization"] == "Basic bWU6cEBzcw=="


def test_a_receiver_that_is_not_on_loopback_is_reached_through_the_proxy(monkeypatch):
    monkeypatch.setattr(posting, "is_loopback", lambda _: False)
    with Receiver() as proxy, Receiver() as receiver:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.port}")
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.delenv("NO_PROXY", raising=False)
        assert post(receiver.url) is None
    assert [path for path, _ in proxy.requests] == [receiver.url] and not receiver.requests


@pytest.mark.parametrize(
    ("answer", "failure"),
    [
        ((429, {"Retry-After": "30"}), Failure("it answered 429 Too Many Requests", True, 30)),
        ((503, {"Retry-After": "soon"}), Failure("it answered 503 Service Unavailable")),
        ((599, {}), Failure("it answered 599")),
        ((404, {}), Failure("it answered 404 Not Found", may_pass=False)),
        ("babble", Failure("it gave no HTTP answer, or a proxy refused")),
    ],
)
def test_a_failure_is_told_in_our_own_words(answer, failure):
    with Receiver(answer) as receiver:
        assert post(receiver.url) == failure


@pytest.mark.parametrize("status", [302, 307])
def test_no_redirect_is_followed(status):
    with Receiver() as other, Receiver((status, {"Location": other.url})) as receiver:
        failure = post(receiver.url)
    assert "no redirect is followed" in failure.reason and not failure.may_pass
    assert not other.requests


def test_a_refused_connection_may_pass():
    assert post(f"http://127.0.0.1:{free_port()}/{SECRET}") == Failure("Connection refused")


@pytest.mark.parametrize("fault", ["hang", "trickle"])
def test_a_receiver_that_does_not_finish_is_left(fault):
    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pass_the_time)
            return await posting.post(parse_webhook(receiver.url), b"{}", trio.CapacityLimiter(1))

    async def pass_the_time():
        def has_come():
            with receiver.changed:
                return receiver.changed.wait_for(lambda: receiver.requests, PATIENCE_S)

        assert await trio.to_thread.run_sync(has_come)
        clock.jump(posting.TRY_SECONDS)

    with Receiver(fault) as receiver:
        failure = trio.run(main, clock=(clock := trio.testing.MockClock()))
        assert failure == Failure("it did not answer within 10 s")
        assert receiver.was_left.wait(PATIENCE_S)


def test_a_certificate_is_checked(tmp_path, monkeypatch):
    openssl, pem = require(shutil.which("openssl"), "openssl"), tmp_path / "own.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=receiver"
    files = "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", tmp_path / "key", "-out", pem
    subprocess.run([openssl, *request.split(), *files], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem, tmp_path / "key")
    with Receiver(tls=tls) as receiver:
        assert "not trusted" in post(receiver.url).reason and not receiver.requests
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        assert post(receiver.url) is None and receiver.requests
