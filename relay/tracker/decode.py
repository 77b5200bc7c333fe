"""Reads a capture with the right codec or adapter. Ingest and every rebuild come through here."""

from collections.abc import Mapping

from relay.model import captures, entries
from relay.model import observations as seen
from relay.model.captures import Capture, HookCapture, LogCapture, RequestCapture, RunInfo
from relay.model.decisions import Decision
from relay.model.messages import Reply, ToolRequest
from relay.model.observations import Decoded, Observation, Origin
from relay.model.usage import Usage
from relay.spec.adapter import OWN_SESSION_HEADER
from relay.spec.registry import Registry
from relay.util.jsonio import Json, label, obj, parse_object
from relay.util.structs import replace

_IDENTIFIERS = ("request_id", "generation_id", "conversation_id")
_LABELS = {"profile": "x-nemo-relay-config-profile", "gateway_mode": "x-nemo-relay-gateway-mode"}


def decode_capture(capture: Capture, registry: Registry) -> Decoded:
    match capture:
        case captures.HookCapture():
            return _hook(capture, registry)
        case captures.RequestCapture():
            return _request(capture, registry)
        case captures.ResponseCapture():
            return Decoded(capture, [_response(capture, registry)])
        case captures.LogCapture():
            return Decoded(capture, _told_by_entry(capture, registry), _origin_of_entry(capture))
        case captures.CloseCapture():
            return Decoded(capture, [seen.RecordingStopped(capture.reason)])
        case captures.GapCapture():
            return Decoded(capture, [seen.CapturesLost(capture.number, capture.what, capture.cause)])
    raise ValueError("a kind of capture that this version does not know")


def _origin_of_entry(capture: LogCapture) -> Origin:
    entry = capture.entry
    origin = Origin(agent=capture.agent, session=capture.attribution.session, subagent=entry.subagent)
    if isinstance(entry, entries.Prompt):
        origin.turn = entry.turn
    elif isinstance(entry, entries.Call):
        origin.side, origin.in_conversation = entry.side, not entry.side
    _add_labels(origin, {}, capture.gateway)
    return origin


def _told_by_entry(capture: LogCapture, registry: Registry) -> list[Observation]:
    match entry := capture.entry:
        case entries.Prompt():
            is_marked = entry.text.lstrip().startswith(registry.adapters[capture.agent].injected_prefixes)
            return [seen.TurnStarted(entry.text, entry.injected or is_marked, is_mid_turn=entry.is_mid_turn)]
        case entries.TurnEnd() if entry.subagent:
            return [seen.SubagentEnded(entry.subagent, entry.text, entry.error)]
        case entries.TurnEnd():
            return [seen.TurnAnswered(entry.text), seen.TurnEnded(entry.error)]
        case entries.Call():
            return [_call(entry, registry)]
        case entries.ToolResult() if entry.child_since:
            ended, start = _tool_ended(entry), seen.SubagentSeen(entry.child, entry.subagent, since=entry.child_since)
            return [ended, start, seen.SubagentEnded(entry.child, "" if ended.error else entry.text, ended.error)]
        case entries.ToolResult():
            return [_tool_ended(entry)]
        case entries.SubagentStart():
            hints = tuple(filter(None, (entry.role, entry.text.strip())))
            return [
                seen.SubagentSeen(entry.subagent, entry.parent, entry.role, entry.text, hints, tool_id=entry.tool_id)
            ]
        case entries.Compacted():
            return [seen.CompactionStarted(), seen.CompactionEnded(entry.text)]
        case entries.Total():
            return [seen.TotalLogged(entry)]
        case entries.Description() | entries.Limits():
            return []
        case entries.CorruptRows():
            return [seen.CapturesLost(entry.rows, "row", "the agent's log is damaged there")]
    raise ValueError("a kind of log entry that this version does not know")


def _call(entry: entries.Call, registry: Registry) -> seen.CallLogged:
    codec = registry.codecs[entry.api]
    request, reply = codec.read_request(entry.request), codec.read_reply(entry.reply) or Reply()
    request.incomplete = entry.incomplete
    reply.status, reply.error = entry.status, reply.error or entry.error
    reply.was_turned_down, reply.is_in_a_total = entry.was_retried, entry.is_in_a_total
    if entry.is_output_partial:
        reply.usage = replace(reply.usage, is_output_partial=True)
    vendor = registry.vendor_at(entry.upstream)
    return seen.CallLogged(request, reply, entry.started, entry.provider, entry.upstream, vendor, tuple(entry.unseen))


def _tool_ended(entry: entries.ToolResult) -> seen.ToolEnded:
    """Read a logged result as provisional. The next request has it as the model saw it, with its pictures."""
    cause = (entry.text.partition("\n")[0][:200] or "the tool failed") if entry.is_error_text else entry.error
    request = ToolRequest(entry.tool_id, entry.name, entry.arguments)
    return seen.ToolEnded(request, entry.text, cause, entry.duration, provisional=True, child=entry.child)


def _hook(capture: HookCapture, registry: Registry) -> Decoded:
    adapter, payload = registry.adapters[capture.agent], capture.payload
    observations, origin = adapter.read_hook(payload, capture.gateway)
    origin.agent = capture.agent
    for observation in observations:
        if isinstance(observation, seen.CallAnnounced):
            observation.vendor = registry.vendor_at(observation.upstream)
            observation.request.incomplete = capture.cut or observation.request.incomplete
    if _was_stopped(capture):
        observations = [each for each in observations if not isinstance(each, seen.CallAnnounced)]
    _add_identifiers(origin, capture.headers, [payload, *(obj(payload.get(name)) for name in adapter.nested_fields)])
    _add_labels(origin, capture.headers, capture.gateway)
    return Decoded(capture, observations, origin)


def _request(capture: RequestCapture, registry: Registry) -> Decoded:
    codec, body = registry.codecs[capture.api], capture.body or {}
    request = codec.request_of(capture)
    observations, origin = registry.adapters.read_traffic(capture.headers, request)
    origin.session = origin.session or label(body.get("session_id"))
    _add_identifiers(origin, capture.headers, [body, obj(body.get("metadata"))])
    if request.conversation:
        origin.identifiers.setdefault("conversation_id", request.conversation)
    _add_labels(origin, capture.headers, capture.gateway)
    began = seen.CallBegan(capture.exchange, request, capture.upstream, registry.vendor_at(capture.upstream))
    began.is_withheld = _was_stopped(capture)
    return Decoded(capture, [*observations, began], origin)


def _response(capture: captures.ResponseCapture, registry: Registry) -> Observation:
    reply = registry.codecs[capture.api].reply_of(capture)
    if capture.is_replayed:  # no backend may price its tokens again
        reply = replace(reply, usage=Usage(0, 0, 0), bills=(), answering_usage=None, is_replayed=True)
    if capture.is_final:
        reply = replace(reply, is_final=True)
    if capture.is_fetch:
        return seen.ReplyFetched(reply)
    return seen.CallEnded(capture.exchange, reply, capture.first_token_at)


def _was_stopped(capture: HookCapture | RequestCapture) -> bool:
    return any(Decision.read(each).stops for each in capture.decisions)


def _add_identifiers(origin: Origin, headers: Mapping[str, str], holders: list[Json]) -> None:
    """Add the ids that any caller may give, as docs/programs.md lists them. Our own headers come first."""
    origin.session = label(headers.get(OWN_SESSION_HEADER)) or origin.session
    origin.subagent = label(headers.get("x-nemo-relay-subagent-id")) or origin.subagent
    for name in _IDENTIFIERS:
        values = [headers.get(f"x-nemo-relay-{name.replace('_', '-')}"), *(each.get(name) for each in holders)]
        if name == "request_id":
            values.append(headers.get("x-request-id"))
        if value := next(filter(None, map(label, values)), ""):
            origin.identifiers[name] = value


def _add_labels(origin: Origin, headers: Mapping[str, str], run: RunInfo) -> None:
    origin.project = origin.project or run.project
    origin.version = origin.version or run.version
    origin.metadata |= run.metadata
    if given := headers.get("x-nemo-relay-session-metadata"):
        origin.metadata |= parse_object(given) or {"session_metadata": given}
    origin.metadata |= {key: headers[header] for key, header in _LABELS.items() if header in headers}
