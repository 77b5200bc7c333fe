"""The tool results that differ, in a request that does match its take."""

import re
from collections.abc import Iterator

from relay.model.messages import Message, Request
from relay.policy.replay.matching import Difference, is_same, tail_of
from relay.policy.replay.places import Places
from relay.spec.adapter import Adapter


def drift_of_results(
    call: str, earlier: Request, request: Request, adapter: Adapter, places: Places
) -> Iterator[Difference]:
    """`call` names the recorded request, `earlier`, for people. It also learns the ids that the agent has made anew."""
    volatile = adapter.volatile_patterns()
    names = {tool.id: tool.name for message in request.history[-50:] for tool in message.tool_requests}

    def gist(result: Message) -> str:
        return places.neutral(adapter.lasting_part(result.text))

    recorded, now = _results(earlier), _results(request)
    if {each.tool_id for each in recorded} == {each.tool_id for each in now}:  # parallel tools end in any order
        recorded, now = (sorted(results, key=lambda each: each.tool_id) for results in (recorded, now))
    if len(recorded) != len(now):
        yield Difference(f"{call} had {len(recorded)} tool results before it, and now has {len(now)}")
    for old, new in zip(recorded, now, strict=False):
        for pattern in volatile.ids:
            for pair in zip(re.findall(pattern, old.text), re.findall(pattern, new.text), strict=False):
                places.note_id(*pair)
        if not is_same(gist(old), gist(new)):
            name = names.get(new.tool_id) or new.tool_name or "a tool"
            yield Difference.between(f"{name} gave another result, before {call}", gist(old), gist(new))


def _results(request: Request) -> list[Message]:
    return [message for message in tail_of(request) if message.role == "tool"]
