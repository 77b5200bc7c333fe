"""One model call's request and response, which are read from their captures."""

from dataclasses import dataclass

from relay.model import observations
from relay.model.captures import Capture, HookCapture, LogCapture, RequestCapture, ResponseCapture
from relay.model.entries import Call
from relay.model.facts import ModelCallRow
from relay.model.messages import Request
from relay.query.comparison import Comparisons
from relay.query.reader import Reader
from relay.store import spans
from relay.store.captures import pages_of
from relay.store.sessions import StoredSession
from relay.tracker.decode import decode_capture
from relay.util.errors import RelayError
from relay.util.jsonio import Json, present

_WITH_A_REQUEST = (observations.CallBegan, observations.CallAnnounced, observations.CallLogged)


def call_numbered(reader: Reader, session: StoredSession, number: int) -> ModelCallRow:
    calls = spans.count_calls(reader.database, session.number)
    if not (1 <= number <= calls and (call := spans.model_call(reader.database, session.number, number))):
        raise RelayError(f"there is no call {number}: this session has {calls}. relay show lists them.")
    return call


def _capture_at(reader: Reader, session: str, position: int | None) -> Capture | None:
    return None if position is None else next(iter(pages_of(reader.database, session)(position, position + 1)), None)


@dataclass
class AsSent:
    """A call as it was sent. The bodies are the provider's own JSON. If only hooks saw it, they are their payloads."""

    call: int
    request: Json | None
    response: Json | None


def as_sent(reader: Reader, session: str, call: ModelCallRow) -> AsSent:
    """Return a call's request and response. A streamed response is given assembled."""

    def shown(position: int | None, *, is_reply: bool) -> Json | None:
        match _capture_at(reader, session, position):
            case RequestCapture() as sent:
                about = {"target": sent.target, "upstream": sent.upstream, "headers": sent.headers, "cut": sent.cut}
                return present(about) | {"body": sent.text if sent.body is None else sent.body}
            case ResponseCapture() as got:
                whole = reader.registry.codecs[got.api].assembled(got)
                outcome = {"status": got.status, "headers": got.headers, "broken": got.broken, "cut": got.cut}
                return present(outcome) | {"body": whole.body if whole else got.text}
            case LogCapture(entry=Call() as logged):
                return {"body": logged.reply if is_reply else logged.request}
            case HookCapture() as hook if not call.was_on_the_wire:
                body = reader.registry.adapters[hook.agent].whole_body(hook.payload)
                return {"hook": hook.payload} if body is None else {"body": body}
        return None

    return AsSent(call.number, shown(call.request_capture, is_reply=False), shown(call.reply_capture, is_reply=True))


def compared(reader: Reader, session: StoredSession, number: int) -> Json:
    """Return a call's request part by part, against the last one that succeeded in its conversation."""
    call = call_numbered(reader, session, number)
    before, comparisons = spans.call_before(reader.database, session.number, call), Comparisons()
    old, new = (each and _request_of(reader, session.id, each) for each in (before, call))
    if any(each and each.previous_response for each in (old, new)):  # Earlier calls hold the rest of its history.
        calls = reader.trace(session.id, call.request_capture + 1).calls
        old, new = (
            calls[each.number - 1].request if each and each.number <= len(calls) else None for each in (before, call)
        )
    comparison = comparisons.compare(before and before.number, old, new or Request())
    return vars(comparison) | {"parts": comparisons.parts}


def _request_of(reader: Reader, session: str, call: ModelCallRow) -> Request:
    capture = _capture_at(reader, session, call.request_capture)
    seen = decode_capture(capture, reader.registry).observations if capture else []
    bare = Request(incomplete="the request was not recorded")
    return next((each.request for each in seen if isinstance(each, _WITH_A_REQUEST)), bare)
