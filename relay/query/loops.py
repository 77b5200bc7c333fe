"""Stretches in which one agent went round the same tool calls, and got the same from them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from relay.model.spans import ModelCall, ToolCall
from relay.model.trace import Trace
from relay.query.requests import conversation_of
from relay.spec.adapter import Adapter

_FEWEST_ROUNDS = 3
_LONGEST_ROUND = 4


class Loop(NamedTuple):
    tools: list[ToolCall]
    round_length: int

    @property
    def rounds(self) -> int:
        return len(self.tools) // self.round_length

    @property
    def first_round(self) -> list[ToolCall]:
        return self.tools[: self.round_length]

    @property
    def repeating_calls(self) -> list[ModelCall]:
        """The model calls that asked for the tools again."""
        first = set(map(_asker, self.first_round))
        return [call for call in dict.fromkeys(map(_asker, self.tools)) if call and call not in first]


def _asker(tool: ToolCall) -> ModelCall | None:
    return tool.asked_by or (tool.parent.asked_by if isinstance(tool.parent, ToolCall) else None)


def loops_in(trace: Trace, adapter: Adapter) -> list[Loop]:
    """The longest first."""
    by_agent: defaultdict[object, list[ToolCall]] = defaultdict(list)
    for tool in trace.spans(ToolCall):
        if tool.result and not any(isinstance(child, ToolCall) for child in tool.children):
            by_agent[conversation_of(tool)].append(tool)
    loops = [loop for tools in by_agent.values() for loop in _loops_among(tools, adapter)]
    return sorted(loops, key=lambda loop: -len(loop.tools))


def _loops_among(tools: list[ToolCall], adapter: Adapter) -> Iterator[Loop]:
    outcomes = [_outcome(tool, adapter) for tool in tools]
    taken: set[int] = set()
    for length in range(1, _LONGEST_ROUND + 1):
        for places in _repeating(outcomes, length):
            if len(places) >= _FEWEST_ROUNDS * length and taken.isdisjoint(places):
                taken.update(places)
                yield Loop(tools[places.start : places.stop], length)


def _repeating(items: Sequence[object], length: int) -> Iterator[range]:
    """The stretches in which each item equals the one `length` places before it."""
    for is_repeat, run in groupby(range(length, len(items)), lambda place: items[place] == items[place - length]):
        if is_repeat:
            places = list(run)
            yield range(places[0] - length, places[-1] + 1)


def _outcome(tool: ToolCall, adapter: Adapter) -> tuple[str, str]:
    result = tool.error or (tool.result.captioned if tool.result else "")
    return adapter.gist_of_call(tool.request), adapter.gist_of_result(result)
