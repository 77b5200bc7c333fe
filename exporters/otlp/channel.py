"""Calls one backend's trace service over gRPC, which is an optional extra."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from relay.exporters.transport.failures import BusyError, RefusedError, TooLargeError, explained, failure_of
from relay.exporters.transport.http import USER_AGENT, timeout_of
from relay.model.destination import Destination

_METHOD = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
_HEADER_NAME = re.compile(r"[A-Za-z0-9_.-]+")
_OPTIONS = [("grpc.primary_user_agent", USER_AGENT), ("grpc.use_local_subchannel_pool", 1)]


class Channel:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._channel: Any = None

    def export(self, body: bytes) -> bytes:
        """Send a request and return the answer. Raise an OSError of a kind in `failures`."""
        try:
            import grpc
        except ImportError:
            raise RefusedError("gRPC is not installed; install relay with its [grpc] extra") from None
        destination = self._destination
        self._channel = self._channel or self._open()
        try:
            answer: bytes = self._channel.unary_unary(_METHOD)(
                body,
                timeout=timeout_of(destination),
                metadata=self._metadata(),
                compression=grpc.Compression.Gzip if destination.options.get("compression") == "gzip" else None,
            )
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAVAILABLE:  # it would fail our retries until its own back-off ended
                self._channel.close()
                self._channel = None
            raise self._failure_in(error) from None
        return answer

    def _metadata(self) -> list[tuple[str, str]]:
        """Return the headers, checked here since gRPC would complain on the agent's terminal."""
        headers: dict[str, str] = self._destination.secrets.get("headers", {})
        for name, value in headers.items():
            if not (_HEADER_NAME.fullmatch(name) and value.isascii() and value.isprintable()):
                raise RefusedError(f"the header {name} has a character that gRPC cannot send")
        return [(name.lower(), value) for name, value in headers.items()]

    def _open(self) -> Any:
        import grpc

        url, options = urlsplit(self._destination.where), self._destination.options
        if url.scheme != "https":
            return grpc.insecure_channel(url.netloc, _OPTIONS)
        files = (options.get(key) for key in ("certificate", "client_key", "client_certificate"))
        credentials = grpc.ssl_channel_credentials(*(path and Path(path).read_bytes() for path in files))
        return grpc.secure_channel(url.netloc, credentials, _OPTIONS)

    def _failure_in(self, error: Any) -> OSError:
        code, reason, wait = error.code().name, error.details() or "", _asked_wait(error)
        message = explained(code, reason, self._destination)
        if code == "RESOURCE_EXHAUSTED" and wait is not None:  # OTLP allows a retry only then
            return BusyError(message, wait)
        failure = failure_of(code, message, wait)
        is_too_large = "larger than max" in reason  # gRPC's own words: its limit on a message has no code to itself
        return TooLargeError(message) if is_too_large and not isinstance(failure, BusyError) else failure


def _asked_wait(error: Any) -> float | None:
    """Return the seconds in the status's RetryInfo."""
    from google.protobuf.message import DecodeError
    from google.rpc.error_details_pb2 import RetryInfo
    from google.rpc.status_pb2 import Status

    trailers, info = dict(error.trailing_metadata() or ()), RetryInfo()
    try:
        details = Status.FromString(trailers.get("grpc-status-details-bin", b"")).details
        has_info = any(detail.Unpack(info) for detail in details)
    except DecodeError:
        return None
    return max(0.0, float(info.retry_delay.seconds + info.retry_delay.nanos / 1e9)) if has_info else None
