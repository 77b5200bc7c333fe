"""Reads one model call from its captures, to show it as it was sent or to compare it with the request before it."""

from difflib import SequenceMatcher
from itertools import groupby
from typing import Any

from relay.model import observations
from relay.model.captures import Capture, HookCapture, LogCapture, RequestCapture, ResponseCapture
from relay.model.entries import Call
from relay.model.facts import ModelCallRow
from relay.model.messages import Request, ToolSchema
from relay.model.parts import Part, common_length, parts_of, text_of
from relay.query.reader import Reader
from relay.store import spans
from relay.store.captures import pages_of
from relay.store.sessions import StoredSession
from relay.tracker.decode import decode_capture
from relay.util.errors import RelayError
from relay.util.jsonio import Json, present
from relay.util.structs import Struct, asdict, replace

Stretch = tuple[str, list[int]]  # "same", "added", "removed" or "moved", and the places of those parts


class ShownPart(Struct):
    kind: str
    name: str
    text: str


class Comparison(Struct):
    previous: int | None
    stretches: list[Stretch]
    parameters: Json
    changed_parameters: dict[str, list[Any]]
    not_compared: list[str] = []  # since what was recorded of one request lacks them


class Comparisons:
    """Compares requests. `parts` lists each distinct part once, and a comparison names one by its place there."""

    def __init__(self) -> None:
        self.parts: list[ShownPart] = []
        self._places: dict[bytes, int] = {}
        self._tool_names: dict[str, str] = {}

    def compare(self, previous: int | None, before: Request | None, new: Request) -> Comparison:
        """Compare a request with that of the call numbered `previous`."""
        old, not_compared = _comparable(before, new) if before else (Request(parameters=new.parameters), [])
        changed = {
            key: [old.parameters.get(key), new.parameters.get(key)]
            for key in old.parameters | new.parameters
            if old.parameters.get(key) != new.parameters.get(key)
        }
        stretches = _stretches(self._place(parts_of(old)), self._place(parts_of(new)))
        return Comparison(previous, stretches, new.parameters, changed, not_compared)

    def _place(self, parts: list[Part]) -> list[int]:
        for part in parts:
            if part.key not in self._places:
                asked = () if isinstance(part, ToolSchema) else part.tool_requests
                self._tool_names |= {tool.id: tool.name for tool in asked}
                self._places[part.key] = len(self.parts)
                self.parts.append(self._shown(part))
        return [self._places[part.key] for part in parts]

    def _shown(self, part: Part) -> ShownPart:
        if isinstance(part, ToolSchema):
            return ShownPart("tool schema", part.name, text_of(part))
        if part.role == "tool":
            name = self._tool_names.get(part.tool_id) or part.tool_name or part.tool_id
            return ShownPart("tool result", name, text_of(part))
        return ShownPart(part.role, "", text_of(part))


def _comparable(old: Request, new: Request) -> tuple[Request, list[str]]:
    """Return `old`, made equal to `new` wherever a difference may lie only in what was recorded."""
    if new.is_partial and not new.incomplete:
        return replace(old, history=()), ["the history that the provider holds"]
    if not (old.incomplete or new.incomplete):
        return old, []
    in_both = {key: value for key, value in old.parameters.items() if key in new.parameters}
    left_out = ["tool schemas"] if old.tools != new.tools or not new.tools else []
    if old.parameters.keys() != new.parameters.keys():
        left_out.append("some parameters")
    if bool(old.system) != bool(new.system):
        old = replace(old, system=new.system)
        left_out.append("the system prompt")
    return replace(old, tools=new.tools, parameters=new.parameters | in_both), left_out


def _stretches(old: list[int], new: list[int]) -> list[Stretch]:
    same = common_length(old, new)
    found = [("same", new[:same])]
    for opcode, i, j, k, m in SequenceMatcher(None, old[same:], new[same:], autojunk=False).get_opcodes():
        gone, come = old[same + i : same + j], new[same + k : same + m]
        found += [("same", come)] if opcode == "equal" else [("removed", gone), ("added", come)]
    removed, added = (
        {p for change, places in found if change == kind for p in places} for kind in ("removed", "added")
    )
    stretches: list[Stretch] = []
    for change, places in found:
        if change == "same":
            stretches.append((change, places))
        elif change == "removed":
            stretches.append((change, [place for place in places if place not in added]))
        else:
            runs = groupby(places, lambda place: "moved" if place in removed else "added")
            stretches += [(kind, list(run)) for kind, run in runs]
    return [stretch for stretch in stretches if stretch[1]]


_WITH_A_REQUEST = (observations.CallBegan, observations.CallAnnounced, observations.CallLogged)


def call_numbered(reader: Reader, session: StoredSession, number: int) -> ModelCallRow:
    calls = spans.count_calls(reader.database, session.number)
    if not (1 <= number <= calls and (call := spans.model_call(reader.database, session.number, number))):
        raise RelayError(f"there is no call {number}: this session has {calls}. relay show lists them.")
    return call


def _capture_at(reader: Reader, session: str, position: int | None) -> Capture | None:
    return None if position is None else next(iter(pages_of(reader.database, session)(position, position + 1)), None)


def as_sent(reader: Reader, session: StoredSession, number: int) -> Json:
    """Return a call's request and assembled response, in the provider's own JSON, or else as its hooks' payloads."""
    call = call_numbered(reader, session, number)

    def shown(position: int | None, *, is_reply: bool) -> Json | None:
        match _capture_at(reader, session.id, position):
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

    request, response = shown(call.request_capture, is_reply=False), shown(call.reply_capture, is_reply=True)
    return {"call": number, "request": request, "response": response}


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
    return asdict(comparison) | {"parts": comparisons.parts}


def _request_of(reader: Reader, session: str, call: ModelCallRow) -> Request:
    capture = _capture_at(reader, session, call.request_capture)
    seen = decode_capture(capture, reader.registry).observations if capture else []
    bare = Request(incomplete="the request was not recorded")
    return next((each.request for each in seen if isinstance(each, _WITH_A_REQUEST)), bare)
