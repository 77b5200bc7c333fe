import base64
import contextlib
import gc
import ssl
import sys

import pytest
import trustme
from google.rpc.status_pb2 import Status

from relay.exporters.transport.failures import (
    BrokenError,
    BusyError,
    RefusedError,
    RejectedError,
    SlowError,
    TooLargeError,
)
from relay.exporters.transport.http import Poster, timeout_of
from relay.model.destination import Destination
from support.upstreams import RawServer, whole
from support.world import write


def test_posts_share_one_connection_and_load_the_authorities_once(world):
    authority, context, connections = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), set()
    authority.issue_cert("127.0.0.1").configure_cert(context)
    certificate = write(world.root / "ca.pem", authority.cert_pem.bytes())

    def answer(request, connection):
        connections.add(connection.getpeername())
        connection.sendall(whole(b"taken"))

    with RawServer(answer, tls=context) as backend:
        poster = Poster(Destination("any", backend.url, {"certificate": str(certificate)}))
        poster.post(b"first", {})
        certificate.unlink()
        assert [poster.post(b"more", {}) for _ in range(5)] == [b"taken"] * 5
        with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
            Poster(Destination("any", backend.url)).post(b"", {})
    assert len(connections) == 1


def test_a_body_goes_with_its_length_and_is_let_go_at_once():
    body = b"spans".upper()
    holders = sys.getrefcount(body)
    with RawServer(whole(b"")) as backend, contextlib.ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        Poster(Destination("any", backend.url)).post(body, {})
        assert sys.getrefcount(body) == holders
    (request,) = backend.received
    assert (request.body, request.header("content-length"), not request.header("transfer-encoding")) == (
        b"SPANS",
        "5",
        True,
    )


def test_a_redirect_is_not_followed():
    with RawServer(whole(b"")) as other, RawServer(whole(b"", 307, f"Location: {other.url}")) as backend:
        poster = Poster(Destination("any", backend.url, secrets={"headers": {"key": "secret"}}))
        with pytest.raises(OSError, match="HTTP 307"):
            poster.post(b"", {})
    assert other.received == []


@pytest.mark.parametrize(("headers", "sent"), [({}, "Basic bWU6cEBzcw=="), ({"Authorization": "Own é"}, "Own é")])
def test_a_login_in_the_url_is_sent_unless_a_header_gives_one(headers, sent):
    with RawServer(whole(b"")) as backend:
        secrets = {"url": backend.url.replace("//", "//me:p%40ss@") + "/in?team=a", "headers": headers}
        Poster(Destination("any", backend.url, secrets=secrets)).post(b"", {})
    (request,) = backend.received
    assert (request.line, request.header("authorization")) == ("POST /in?team=a HTTP/1.1", sent)


def test_a_proxy_from_the_environment_is_used(monkeypatch):
    with RawServer(whole(b"")) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        Poster(Destination("any", "http://backend.test/in")).post(b"", {})
    assert proxy.received[0].line == "POST http://backend.test/in HTTP/1.1"


def failure_of(answer, options=None, headers=None, login="", query=""):
    with RawServer(answer) as backend, pytest.raises(OSError) as raised:
        url = backend.url.replace("//", f"//{login}") + query
        Poster(Destination.at_url("any", url, options or {}, headers or {})).post(b"", {})
    return raised.value


@pytest.mark.parametrize(
    ("statuses", "kind"),
    [
        ((429, 502, 503), BusyError),
        ((504,), SlowError),
        ((400, 422), RejectedError),
        ((413,), TooLargeError),
        ((500,), BrokenError),
        ((302, 401, 403, 404, 405, 408, 415, 501, 599), RefusedError),
    ],
)
def test_each_status_has_its_kind_of_failure(statuses, kind):
    assert {type(failure_of(whole(b"", status))) for status in statuses} == {kind}


def test_silence_is_slowness_and_a_hang_up_is_an_outage():
    assert type(failure_of(lambda *_: None, {"timeout_millis": 50})) is SlowError
    assert type(failure_of(lambda *_: True)) is OSError
    assert timeout_of(Destination("any", "")) == 10


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        (["Retry-After: 60"], 60),
        (["Retry-After: Sun, 06 Nov 1994 08:51:07 GMT", "Date: Sun, 06 Nov 1994 08:49:37 GMT"], 90),
        (["Retry-After: Sun Nov  6 08:51:07 1994", "Date: Sun, 06 Nov 1994 08:49:37 GMT"], 90),
        (["Retry-After: Sun, 06 Nov 1994 08:51:07 GMT"], 0),
        (["Retry-After: soon"], None),
        (["Retry-After: -5"], None),
        ([], None),
    ],
)
def test_retry_after_is_read_as_seconds_or_a_date(headers, wait):
    assert failure_of(whole(b"", 429, *headers)).wait == wait


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("text/plain", b"unknown\r\n\x00\x1b\xe2\x80\xae project."),
        ("application/x-protobuf", Status(code=3, message="unknown project").SerializeToString()),
        ("application/x-protobuf", b"unknown project"),
        ("application/json", b'{"code": 3, "message": "unknown project"}'),
        ("application/json", b'{"error": {"message": "unknown project"}}'),
        ("application/json", b'{"detail": [{"msg": "unknown project"}]}'),
        ("text/html", b"<html><title>unknown&#32;project</title><body>Much more</body></html>"),
    ],
)
def test_a_failure_gives_the_backends_reason(content_type, body):
    assert str(failure_of(whole(body, 400, f"Content-Type: {content_type}"))) == "HTTP 400 Bad Request: unknown project"


def test_a_reason_is_short_and_quotes_no_credential():
    basic = base64.b64encode(b"public-half:secret-half").decode()
    headers = {"Authorization": f"Basic {basic}", "x-token": "Bearer fake/token+1", "x-team": "1"}
    quoted = f"{basic} secret-half fake/token+1 fake%2Ftoken%2B1 1 fake-password fake-query-key 401"
    failure = failure_of(whole(quoted.encode(), 401), {}, headers, "me:fake-password@", "/?key=fake-query-key")
    assert str(failure) == f"HTTP 401 Unauthorized: {'[masked] ' * 7}401"
    long = str(failure_of(whole(b"x" * 290 + b"fake/token+1" + b"y" * 100_000, 401), {}, headers))
    assert (len(long) < 350, "fake" in long) == (True, False)


def test_a_header_that_cannot_be_sent_is_not_quoted():
    assert "fake-key" not in str(failure_of(whole(b""), headers={"key": "fake-key\nmore"}))


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (whole(b"<div>Sign in</div>", 200, "Content-Type: text/html"), "web page, perhaps to sign in: Sign in"),
        (whole(b"\n<!DOCTYPE html><title>Log in</title>"), "web page, perhaps to sign in: Log in"),
        (whole(b"", 302, "Location: /login?state=private"), "redirect that is not followed: /login"),
    ],
)
def test_a_sign_in_page_is_a_refusal(answer, said):
    failure = failure_of(answer)
    assert (type(failure), str(failure).endswith(said)) == (RefusedError, True)


@pytest.mark.parametrize("body", [b"", b"OK"])
def test_a_bare_answer_that_is_labelled_html_is_a_delivery(body):
    with RawServer(whole(body, 200, "Content-Type: text/html")) as backend:
        assert Poster(Destination("any", backend.url)).post(b"", {}) == body
    assert backend.received[0].header("user-agent").startswith("relay/")


@pytest.mark.parametrize(
    ("answer", "is_refused"),
    [(b"Please sign in", True), (b'{"error": "unauthorized"}', True), (b"OK", False), (b"{}", False), (b"", False)],
)
def test_a_success_that_says_otherwise_is_no_delivery(answer, is_refused):
    with (
        RawServer(whole(answer)) as backend,
        pytest.raises(OSError, match="refused") if is_refused else contextlib.nullcontext(),
    ):
        assert Poster(Destination("openinference", backend.url)).post(b"", {}) == answer
