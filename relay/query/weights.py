"""The parts that each call showed its model, weighed by their size."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from relay.model.messages import BYTES_A_TOKEN, Request
from relay.model.spans import ModelCall
from relay.model.trace import Trace
from relay.query.requests import Part, conversation_of
from relay.util.jsonio import as_text


class Sent(NamedTuple):
    parts: list[tuple[Part, int]]  # in the order that providers cache them
    rest: int = 0  # the weight of what the trace lacks
    is_rest_held: bool = False  # by the provider


def weighed_calls(trace: Trace) -> Iterator[tuple[ModelCall, Sent]]:
    """A side call or a failed one has no parts."""
    known: dict[object, Request] = {}
    loaded: set[str] = set()
    for call in trace.calls:
        if call.error or call.side:
            yield call, Sent([])
            continue
        request, earlier = call.request, known.get(conversation_of(call), Request())
        if request.incomplete:  # a hook cut these, but they were sent all the same
            request = replace(request, system=request.system or earlier.system, tools=request.tools or earlier.tools)
        known[conversation_of(call)] = request
        loaded.update(_newly_loaded(call, request))
        tools = (tool for tool in request.tools if not tool.is_deferred or tool.name in loaded)
        parts: list[tuple[Part, int]] = [(tool, tool.size) for tool in tools]
        parts += [(message, message.weight) for message in (*request.system, *request.history)]
        rest = 0
        if request.is_partial or (request.incomplete and not request.tools):
            rest = max(0, (call.reply.own_usage.prompt or 0) * BYTES_A_TOKEN - sum(weight for _, weight in parts))
        yield call, Sent(parts, rest, request.is_partial)


def _newly_loaded(call: ModelCall, request: Request) -> list[str]:
    """A deferred tool is loaded by a search's result, which names it in a block, or shows that it was by a call."""
    if not (deferred := [tool.name for tool in request.tools if tool.is_deferred]):
        return []
    new = (*call.input.earlier, *call.input.messages)
    blocks = " ".join(as_text(block.data) for message in new for block in message.extras.blocks)
    asked = {tool.name for tool in call.reply.message.tool_requests}
    return [name for name in deferred if name in asked or f'"{name}"' in blocks]
