"""One call's request against the request before it."""

from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from itertools import groupby
from typing import Any

from relay.model.messages import Request, ToolSchema
from relay.model.parts import Part, common_length, parts_of, text_of
from relay.util.jsonio import Json

Stretch = tuple[str, list[int]]  # "same", "added", "removed" or "moved", and the places of those parts


@dataclass
class ShownPart:
    kind: str
    name: str
    text: str


@dataclass
class Comparison:
    previous: int | None
    stretches: list[Stretch]
    parameters: Json
    changed_parameters: dict[str, list[Any]]
    not_compared: list[str] = field(default_factory=list)  # since what was recorded of one request lacks them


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
