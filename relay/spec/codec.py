"""Defines a codec, which reads one wire API. `relay.apis.base` has the steps that all codecs share."""

from abc import ABC, abstractmethod

from relay.model.captures import Assembly, RequestCapture, ResponseCapture
from relay.model.messages import Caching, Message, Reply, Request
from relay.spec.kept import Fields
from relay.util.jsonio import Json


class Codec(ABC):
    """A codec keeps no state, and must cope with any field being absent or of any type."""

    api: str
    history_field = "messages"
    system_field = ""
    caching = Caching()
    shape: Fields  # what `metadata_only` keeps of its requests and replies

    @abstractmethod
    def request_of(self, capture: RequestCapture) -> Request:
        """Read a request. The whole capture is given, since some APIs name the model in the URL."""

    @abstractmethod
    def reply_of(self, capture: ResponseCapture) -> Reply: ...

    @abstractmethod
    def read_request(self, body: Json) -> Request: ...

    @abstractmethod
    def read_reply(self, body: Json) -> Reply | None:
        """Read a reply, or return None if the body is no reply of this API."""

    @abstractmethod
    def is_stream(self, body: bytes) -> bool: ...

    @abstractmethod
    def assemble(self, stream: bytes) -> Assembly: ...

    @abstractmethod
    def assembled(self, capture: ResponseCapture) -> Assembly | None:
        """Return a response's body as JSON, whether or not it was streamed."""

    @abstractmethod
    def stream_of(self, body: Json, target: str) -> tuple[bytes, str]:
        """Return a reply as the stream that a request for `target` expects, with its content type."""

    @abstractmethod
    def first_output(self, stream: bytes) -> int | None:
        """Return the offset of the first event that carries output."""

    @abstractmethod
    def may_end_with(self, tail: bytes) -> bool:
        """Tell whether a client may take these bytes for a reply's last, and not wait for the connection's end."""

    def read_message(self, item: Json) -> tuple[Message, ...]:
        """Read one item of a request's history."""
        return ()

    def fields_of(self, content_type: str, text: str) -> Json | None:
        """Return the fields of a request that is not JSON, if the API takes such requests."""
        return None

    def with_cache_markers(self, request: bytes, upstream: str) -> tuple[Json, int] | None:
        """Add markers to a request that has none, if its model takes them. Return the body and their number."""
        return None

    def with_history(self, body: Json, earlier: Json, reply: Json) -> Json:
        """Rewrite a request that continues `reply` as one that itself holds the `earlier` request and that reply."""
        return body
