"""Spans over OTLP, by HTTP or gRPC."""

import gzip
from collections.abc import Callable, Sequence
from typing import Protocol

from relay.exporters.openinference.channel import Channel
from relay.exporters.openinference.protobuf import Limits, as_json, partial_success_in, request_of
from relay.exporters.openinference.spans import OtlpSpan, is_span
from relay.exporters.transport.failures import BrokenError, RejectedError, shown
from relay.exporters.transport.remote import Remote
from relay.model.destination import Destination
from relay.model.spans import Span
from relay.model.trace import Event, Trace
from relay.util.health import Health


class Convention(Protocol):
    """Names a span's span and its attributes."""

    def __call__(self, trace: Trace, span: Span, *, full_payloads: bool) -> OtlpSpan: ...


class OtlpEndpoint(Remote[OtlpSpan]):
    unit = "spans"
    needs_every_event = False
    takes_pruned_traces = True

    def __init__(self, destination: Destination, health: Health, convention: Convention) -> None:
        super().__init__(destination, health)
        self._convention = convention
        self._limits = Limits.of(destination.options)
        self._channel = Channel(destination)

    def renderer(self, trace: Trace) -> Callable[[Event], list[OtlpSpan]]:
        full = self.destination.options.get("full_payloads", False)

        def render(event: Event) -> list[OtlpSpan]:
            if not is_span(event):
                return []
            return [self._limits.applied_to(self._convention(trace, event.span, full_payloads=full))]

        return render

    def counts(self, event: Event) -> bool:
        return is_span(event)

    def size(self, item: OtlpSpan) -> int:
        size = 0
        for key, value in item.attributes.items():
            size += len(key) + 16
            if isinstance(value, str):
                size += len(value) if value.isascii() else 3 * len(value)
        return size

    def as_file(self, trace: Trace, *, is_binary: bool) -> bytes:
        request = request_of(self.items_of(trace), self.destination.options)
        return request.SerializeToString() if is_binary else as_json(request) + b"\n"

    def probe(self) -> str:
        """Send no spans. Some backends reject that, which is no failure, so their reason is returned."""
        try:
            self.send([])
        except BrokenError:
            raise
        except RejectedError as error:
            return str(error)
        return ""

    def send(self, items: Sequence[OtlpSpan]) -> None:
        partial = partial_success_in(self._export(items))
        if partial.rejected > 0:
            self.count_rejected(shown(partial.reason, self.destination) or "it gave no reason", partial.rejected)
        for span in items:
            self._count_losses(span)

    def _export(self, spans: Sequence[OtlpSpan]) -> bytes:
        options = self.destination.options
        request, transport = request_of(spans, options), options.get("transport")
        if transport == "grpc":
            return self._channel.export(request.SerializeToString())
        if transport == "http_json":
            body, headers = as_json(request), {"Content-Type": "application/json"}
        else:
            body, headers = request.SerializeToString(), {"Content-Type": "application/x-protobuf"}
        if options.get("compression") == "gzip":
            return self.poster.post(gzip.compress(body, 3), headers | {"Content-Encoding": "gzip"})
        return self.poster.post(body, headers)

    def _count_losses(self, span: OtlpSpan) -> None:
        for key in span.cut_attributes:
            self.health.count("cut attributes", f"{key} was longer than {self._limits.length} characters")
        if span.dropped_attributes:
            cause = f"a span had more than {self._limits.attributes}"
            self.health.count("dropped attributes", cause, span.dropped_attributes)
