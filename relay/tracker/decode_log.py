"""What an entry of an agent's log means."""

from relay.model import entries
from relay.model import observations as seen
from relay.model.captures import LogCapture
from relay.model.messages import Reply, ToolRequest
from relay.model.observations import Observation, Origin, Reading
from relay.spec.registry import Registry


def read_entry(capture: LogCapture, registry: Registry) -> Reading:
    entry = capture.entry
    origin = Origin(agent=capture.agent, session=capture.attribution.session, subagent=entry.subagent)
    if isinstance(entry, entries.Prompt):
        origin.turn = entry.turn
    elif isinstance(entry, entries.Call):
        origin.side, origin.in_conversation = entry.side, not entry.side
    return _observations(capture, registry), origin


def _observations(capture: LogCapture, registry: Registry) -> list[Observation]:
    match entry := capture.entry:
        case entries.Prompt():
            is_marked = entry.text.lstrip().startswith(registry.adapters[capture.agent].injected_prefixes)
            return [seen.TurnStarted(entry.text, entry.injected or is_marked)]
        case entries.TurnEnd() if entry.subagent:
            return [seen.SubagentEnded(entry.subagent, entry.text, entry.error)]
        case entries.TurnEnd():
            return [seen.TurnAnswered(entry.text), seen.TurnEnded(entry.error)]
        case entries.Call():
            return [_call(entry, registry)]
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
        case entries.CorruptRows():
            return [seen.CapturesLost(entry.rows, "row", "the agent's log is damaged there")]
    raise ValueError("a kind of log entry that this version does not know")


def _call(entry: entries.Call, registry: Registry) -> seen.CallLogged:
    codec = registry.codecs[entry.api]
    request, reply = codec.read_request(entry.request), codec.read_reply(entry.reply) or Reply()
    request.incomplete = entry.incomplete
    reply.status, reply.error = entry.status, reply.error or entry.error
    reply.was_turned_down, reply.is_in_a_total = entry.was_retried, entry.is_in_a_total
    vendor = registry.vendor_at(entry.upstream)
    return seen.CallLogged(request, reply, entry.started, entry.provider, entry.upstream, vendor, tuple(entry.unseen))


def _tool_ended(entry: entries.ToolResult) -> seen.ToolEnded:
    """The next request has the result as the model saw it, with its pictures."""
    cause = (entry.text.partition("\n")[0][:200] or "the tool failed") if entry.is_error_text else entry.error
    request = ToolRequest(entry.tool_id, entry.name, entry.arguments)
    return seen.ToolEnded(request, entry.text, cause, entry.duration, provisional=True, child=entry.child)
