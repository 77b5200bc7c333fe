"""Posts to one backend, over connections that are kept."""

import html
import re
import time
from datetime import UTC
from email.utils import parsedate_to_datetime
from functools import cached_property
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from relay import __version__
from relay.exporters.transport.failures import SlowError, explained, failure_of, shown
from relay.model.destination import Destination
from relay.net.addresses import without_credentials
from relay.net.outbound import Network
from relay.util.jsonio import parse_object

if TYPE_CHECKING:
    import ssl

    import httpx2

USER_AGENT = f"relay/{__version__}"
_TIMEOUT_MILLIS = 10_000
_LONGEST_ANSWER = 1 << 16
_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_MESSAGE_FIELDS = ("message", "error", "detail", "errors", "error_description", "msg")
_PAGE_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*<(?:!doctype|!--|\?xml|html|head|body|meta|script|form)", re.IGNORECASE)
_TAG = re.compile(rb"<[A-Za-z!]")
_TITLE = re.compile(r"<title[^<>]*>([^<]*)", re.IGNORECASE)


def timeout_of(destination: Destination) -> float:
    return float(destination.options.get("timeout_millis") or _TIMEOUT_MILLIS) / 1000


class Poster:
    """Follows no redirect, since the headers may be credentials. httpx2 is imported with the first post."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._timeout = timeout_of(destination)
        self._url = destination.url
        self._headers: dict[str, str] = destination.secrets.get("headers", {})
        self._options = destination.options

    @cached_property
    def _client(self) -> "httpx2.Client":
        import httpx2

        return httpx2.Client(
            headers={"User-Agent": USER_AGENT},
            verify=self._tls() if self._url.startswith("https:") else False,
            proxy=Network().proxy_for(self._url),
            trust_env=False,
            timeout=self._timeout,
        )

    def _tls(self) -> "ssl.SSLContext":
        context = Network().tls_context(self._options.get("certificate"))
        if certificate := self._options.get("client_certificate"):
            context.load_cert_chain(certificate, self._options.get("client_key"))
        return context

    def post(self, body: bytes, headers: dict[str, str]) -> bytes:
        """Post, and return the answer's start. Raise OSError, of a kind in `failures` if the backend was reached."""
        import httpx2

        try:
            response, answer = self._exchange(body, httpx2.Headers(self._headers | headers, encoding="utf-8"))
        except (httpx2.ReadTimeout, httpx2.WriteTimeout):
            raise SlowError(f"no answer within {self._timeout:g} s") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, ImportError) as error:  # a SOCKS proxy needs an extra
            raise OSError(shown(str(error), self._destination) or type(error).__name__) from None
        if failure := self._failure_in(response, answer):
            raise failure
        return answer

    def _exchange(self, body: bytes, headers: "httpx2.Headers") -> "tuple[httpx2.Response, bytes]":
        import httpx2

        url = httpx2.URL(self._url)
        if "authorization" in headers:  # httpx2 would replace it with the login in the URL
            url = url.copy_with(userinfo=b"")
        answer = b""
        headers["Content-Length"] = str(len(body))
        content = iter([body])  # httpx2 keeps each request in a cycle, which would hold bytes until it is collected
        with self._client.stream("POST", url, content=content, headers=headers) as response:
            deadline = time.monotonic() + self._timeout  # httpx2 times each read, so an answer could trickle for ever
            for part in response.iter_bytes():
                answer += part
                if len(answer) > _LONGEST_ANSWER or time.monotonic() > deadline:
                    break
        return response, answer[:_LONGEST_ANSWER]

    def _failure_in(self, response: "httpx2.Response", answer: bytes) -> OSError | None:
        status, content_type = response.status_code, response.headers.get("content-type", "").lower()
        is_page = _is_page(answer, content_type)
        if response.is_success and not (is_page or _is_refusal(answer)):
            return None
        failure, reason = f"HTTP {status} {_PHRASES.get(status, '')}".strip(), _reason_in(answer, content_type)
        if response.is_success:
            failure += ", but with a web page, perhaps to sign in" if is_page else ", but refused"
        elif response.is_redirect:
            failure += ", a redirect that is not followed"
            reason = without_credentials(response.headers.get("location", ""))
        return failure_of(status, explained(failure, reason, self._destination), _asked_wait(response.headers))


def _asked_wait(headers: "httpx2.Headers") -> float | None:
    """Return Retry-After in seconds. A date is compared with the backend's clock, which may differ from ours."""
    value = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    if (until := _moment(value)) is None:
        return None
    return max(0.0, until - (_moment(headers.get("date", "")) or time.time()))


def _moment(date: str) -> float | None:
    try:
        moment = parsedate_to_datetime(date)
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _is_page(body: bytes, content_type: str) -> bool:
    """Tell whether a body is a web page. Its type is not enough, since web frameworks label a bare "OK" as HTML."""
    return bool(_PAGE_START.match(body) or ("html" in content_type and _TAG.search(body)))


def _is_refusal(body: bytes) -> bool:
    """Tell whether a success's body is really a refusal. Healthy backends answer with all sorts of other words."""
    if (document := parse_object(body)) is not None:
        return bool(document.get("error"))
    return re.match(rb"[ -~]{0,100}?(?:(?:sign|log)[ -]?in|unauthori[sz]ed|forbidden)", body, re.IGNORECASE) is not None


def _reason_in(body: bytes, content_type: str) -> str:
    """Return a failure's reason. OTLP asks for a Status message, but backends also send JSON, text or a page."""
    text = body.decode(errors="replace")
    if _is_page(body, content_type):
        title = _TITLE.search(text)
        return html.unescape(title[1] if title else re.sub(r"<[^<>]*>", " ", text))
    if "protobuf" in content_type and (message := _status_message(body)):
        return message
    return _message_in(parse_object(text)) or text


def _status_message(body: bytes) -> str:
    from google.protobuf.message import DecodeError
    from google.rpc.status_pb2 import Status

    try:
        return str(Status.FromString(body).message)
    except DecodeError:
        return ""


def _message_in(value: Any, depth: int = 4) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        value = [value.get(field) for field in _MESSAGE_FIELDS]
    if not isinstance(value, list) or depth == 0:
        return ""
    return "; ".join(filter(None, (_message_in(each, depth - 1) for each in value)))
