"""Holds the steps of reading that are the same for every API, and finds failures that came with a good status.

Resellers and proxies send such failures, in envelopes of their own. A model may also truly say nothing, and then its
reply has a finish reason or token counts.
"""

import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from typing import Any

from relay.apis import sse
from relay.apis.fields import first_string, read_error, read_tools
from relay.apis.shapes import COMMON
from relay.apis.sse import Events
from relay.apis.urls import place_of
from relay.model.captures import Assembly, RequestCapture, ResponseCapture
from relay.model.messages import Message, Reply, Request
from relay.model.shared import once, once_each
from relay.spec.codec import Codec
from relay.spec.kept import Fields
from relay.util.jsonio import Json, as_text, label, obj, objects, parse_object, string, without
from relay.util.text import inflected

_CODES = ("code", "status_code", "error_code", "__type")  # AWS answers a path that it does not know with the last
_GOOD_CODES = ("", "0", "200", "ok", "success")
_WORDS = ("msg", "message", "Message", "detail", "status_msg", "error_msg", "errmsg", "errorMessage")
_ANSWERS = ("choices", "content")
_JSON_OPENING = re.compile(r"\{|\[\s*\{")
_MARKUP = re.compile(r"<(style|script)\b.*?(?:</\1>|$)|<[^<>]*>", re.DOTALL | re.IGNORECASE)
_BRIEF = 200

_UNREADABLE = "the body could not be read; the store has it"
_LAST_EVENT = re.compile(rb'"usage\w*":\s*\{|\[DONE\]|"message_stop"')


def _failure_stated(body: Json) -> Json | None:
    """Return the failure that a body or an event states, in the shape of a provider's `error`."""
    for holder in (body, obj(body.get("base_resp")), obj(body.get("Output")), *objects(body.get("errors"))[:1]):
        code = next((label(holder[key]) for key in _CODES if key in holder), "")
        has_bad_code = code.lower() not in _GOOD_CODES
        is_named = any(holder.get(key) == "error" for key in ("type", "object", "status"))
        if has_bad_code or is_named or holder.get("success") is False:
            words = first_string(holder, *_WORDS) or as_text(body)[:_BRIEF]
            return {"code": code if has_bad_code else "", "message": words}
    return None


def is_blank(reply: Reply) -> bool:
    """Tell whether nothing in a reply shows that a model has run."""
    said, usage = reply.message, reply.usage
    has_output = said.text or said.reasoning or said.tool_requests or said.media or said.extras.blocks
    return not (has_output or reply.finish_reason or usage.prompt or usage.completion)


def is_only_words(body: Json) -> bool:
    """Tell whether a body holds a proxy's words and nothing that could be a model's."""
    return body.keys() <= {*_WORDS, "errors", "errorType"}


def _lacks_its_answer(body: Json) -> bool:
    """Tell whether a body is a reply's empty shell, as routers send when the model's host has failed."""
    return any(body[key] in (None, []) for key in _ANSWERS if key in body)


def failure_in_place_of_reply(body: Json | None, text: str | None) -> str:
    """Describe a whole body that is no reply of its API.

    Returns "" if the model may have answered all the same, in a form that relay does not know or in bytes that were
    lost on the way. Such a call is marked as unreadable, and a budget does not take it for free.
    """
    if body is None:
        words = " ".join((text or "")[:_BRIEF].lstrip("\ufeff").split())
        is_failure = words.isprintable() and not _JSON_OPENING.match(words)
    else:
        holder = next(iter(objects(body.get("errors"))), body)
        words = first_string(holder, *_WORDS) if body else "{}"
        is_failure = not obj(body.get("usage"))
    return f"something else came instead of a reply: {words}" if words and is_failure else ""


def page_text(body: str) -> str:
    """Return the first words of a sign-in or maintenance page, which proxies send with any status."""
    if not body[:_BRIEF].lstrip("\ufeff \t\r\n").startswith("<"):
        return ""
    words = _MARKUP.sub(" ", body[:5000]).split()
    return " ".join(words)[:_BRIEF] or "it has no text"


class BaseCodec(Codec):
    shape: Fields = COMMON
    first_token: re.Pattern[bytes]  # matches the first event that carries output

    @abstractmethod
    def assemble_events(self, events: Iterable[Json]) -> Assembly: ...

    def to_events(self, body: Json) -> list[Json]:
        """Return the events from which `assemble_events` would make this reply."""
        return [body]

    def stream_of(self, body: Json, target: str) -> tuple[bytes, str]:
        return sse.written(self.to_events(body)), sse.CONTENT_TYPE

    def request_of(self, capture: RequestCapture) -> Request:
        body = capture.body
        if body is None:
            body = self.fields_of(capture.headers.get("content-type", ""), capture.text or "")
        if body is None:
            request = Request(api=self.api, incomplete=capture.cut or _UNREADABLE, is_unreadable=not capture.cut)
        else:
            request = self.read_request(body)
            request.incomplete = capture.cut
        place = place_of(capture.target)
        request.model = place.model if place.seller else request.model or place.model
        request.seller, request.region = place.seller, place.region
        request.streamed |= place.is_streamed
        return request

    def assembled(self, capture: ResponseCapture) -> Assembly | None:
        if capture.assembly:
            return capture.assembly
        if capture.stream is not None:
            return self.assemble(capture.stream.encode("utf-8", "surrogateescape"))
        return None if capture.body is None else Assembly(capture.body, capture.finished, capture.lost, capture.gap)

    def reply_of(self, capture: ResponseCapture) -> Reply:
        assembly = self.assembled(capture)
        parsed = self.read_reply(assembly.body) if assembly else None
        reply = parsed or Reply()
        reply.status = status = capture.status
        if status and status >= 300:
            cause = reply.error or read_error(assembly.body if assembly else (capture.text or "").strip())
            reply.error = f"HTTP {status}: {cause}".removesuffix(": ")
        elif assembly and not reply.error and is_blank(reply) and (failure := _failure_stated(assembly.body)):
            reply.error, reply.incomplete = read_error(failure), ""
        elif parsed and assembly:
            _note_gaps(reply, assembly, capture)
            if not (reply.error or reply.incomplete) and is_blank(reply) and _lacks_its_answer(assembly.body):
                reply.error = "the reply holds no answer, no finish reason and no token counts"
        elif page := page_text(capture.text or ""):
            reply.error = f"a web page came instead of a reply: {page}"
        else:
            is_whole = not (capture.cut or capture.broken or status == HTTPStatus.ACCEPTED)
            body = assembly.body if assembly else None
            reply.error = failure_in_place_of_reply(body, capture.text) if is_whole else capture.broken
            reply.is_unreadable = not (capture.cut or reply.error)
            reply.incomplete = _UNREADABLE if reply.is_unreadable else capture.cut
        return reply

    def read_system(self, value: Any) -> Iterator[Message]:
        if string(value):
            yield Message("system", (value,))
        for block in objects(value):
            yield once(_system_block, block)

    def read_request(self, body: Json) -> Request:
        items = body.get(self.history_field)
        messages = once_each(self.read_message, items)
        if string(items):
            messages = [Message("user", (string(items),))]
        leading = next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
        system = tuple(self.read_system(body.get(self.system_field)))
        return Request(
            api=self.api,
            model=label(body.get("model")),
            system=(*system, *messages[:leading]),
            system_blocks=len(system),
            history=tuple(messages[leading:]),
            tools=read_tools(body.get("tools")),
            parameters=without(body, self.history_field, self.system_field, "tools"),
            caching=self.caching,
            streamed=body.get("stream") is True,
        )

    def is_stream(self, body: bytes) -> bool:
        return sse.is_event_stream(body)

    def may_end_with(self, tail: bytes) -> bool:
        return _LAST_EVENT.search(tail) is not None

    def first_output(self, stream: bytes) -> int | None:
        found = self.first_token.search(stream)
        return found.start() if found else None

    def events_of(self, stream: bytes) -> Events:
        return sse.read(stream)

    def assemble(self, stream: bytes) -> Assembly:
        events = self.events_of(stream)
        assembly = self.assemble_events(events.read)
        if not (assembly.finished or assembly.body.get("error")) and (failure := self._failure_in(events, assembly)):
            assembly.body["error"] = failure
        return Assembly(assembly.body, assembly.finished or events.is_done, events.unreadable, assembly.gap)

    def _failure_in(self, events: Events, assembly: Assembly) -> Json | None:
        """Find why a stream has no proper end. Servers send [DONE] after a failure too, so that proves nothing."""
        last = events.read[-1] if events.read else {}
        is_ordinary_event = last.get("type") not in (None, "error")  # its `code` may be a program's source
        if not is_ordinary_event and (failure := _failure_stated(last)):
            return failure
        if events.is_done and not events.unreadable and assembly.body == self.assemble_events([]).body:
            return {"type": "the stream ended without a reply"}
        return None


def _note_gaps(reply: Reply, assembly: Assembly, capture: ResponseCapture) -> None:
    if not (assembly.finished or reply.error or reply.is_pending):  # once the last event is in, a client may hang up
        reply.error = capture.broken or ("" if capture.cut else "the stream ended before its last event")
    if capture.cut:
        reply.incomplete = capture.cut
    elif assembly.unreadable_events:
        events = inflected(assembly.unreadable_events, "event")
        reply.incomplete, reply.is_unreadable = f"{assembly.unreadable_events} {events} could not be read", True
    elif assembly.gap:
        reply.incomplete = assembly.gap


def _system_block(block: Json) -> Message:
    return Message("system", (string(block.get("text")),))


def update_known(target: Json, source: Any) -> None:
    """Copy fields into `target`. The latest value wins, but a null never erases one."""
    target.update((key, value) for key, value in obj(source).items() if value is not None)


def joined_arguments(fragments: list[str]) -> str:
    """Join streamed arguments. Some servers repeat all so far in each fragment, or all of them again in the last."""
    joined, last = "".join(fragments), next(filter(None, reversed(fragments)), "")
    is_repeated = joined != last and last.startswith(next(filter(None, fragments), ""))
    if is_repeated and parse_object(joined) is None and parse_object(last) is not None:
        return last
    return joined
