"""Compares two sessions, step by step."""

import re
from collections.abc import Iterator
from datetime import datetime
from difflib import SequenceMatcher

from relay.model.facts import Node
from relay.query import outline
from relay.query.reader import Reader
from relay.spec.adapter import Adapter
from relay.store.sessions import StoredSession
from relay.util.jsonio import as_text
from relay.util.structs import Struct, asdict


class Step(Struct):
    kind: str  # "prompt", "task", "call" or "tool"
    scope: str
    step: str
    depth: int  # in subagents
    name: str = ""
    text: str = ""  # the prompt, the answer, or a tool's arguments
    subject: str = ""
    result: str = ""
    error: str = ""
    tokens: int | None = None
    cost_usd: float | None = None
    seconds: float | None = None


class Pair(Struct):
    change: str  # "same", "changed", "removed" or "added"
    a: Step | None
    b: Step | None
    differs_in: list[str] = []


class Side(Struct):
    id: str
    title: str
    model: str
    turns: int
    model_calls: int
    tool_calls: int
    failures: int
    prompt_tokens: int | None
    completion_tokens: int | None
    cost_usd: float | None
    cost_is_floor: bool
    seconds: float
    files: list[str]


class Diff(Struct):
    a: Side
    b: Side
    first_difference: int | None  # among the steps
    steps: list[Pair]


_Gist = tuple[str, str, str, str, str]  # a step's kind, name, text, result and error, without what always differs
_FIELDS = ("kind", "name", "text", "result", "error")


def diff_of(reader: Reader, a: StoredSession, b: StoredSession) -> Diff:
    turns = [[node for node in outline.tree(reader, each) if node.kind == "turn"] for each in (a, b)]
    old, new = (list(_steps_in(each, 0)) for each in turns)
    adapters = reader.registry.adapters
    old_gists, new_gists = _gists(a, old, adapters[a.agent]), _gists(b, new, adapters[b.agent])
    pairs = []
    for i, j in _aligned(old_gists, new_gists, range(len(old)), range(len(new)), 3):
        if i is None or j is None:
            pairs.append(Pair("added", None, new[j]) if j is not None else Pair("removed", old[i or 0], None))
            continue
        differs = [name for name, x, y in zip(_FIELDS, old_gists[i], new_gists[j], strict=True) if x != y]
        pairs.append(Pair("changed" if differs else "same", old[i], new[j], differs))
    first = next((index for index, pair in enumerate(pairs) if pair.change != "same"), None)
    return Diff(_side(reader, a, turns[0]), _side(reader, b, turns[1]), first, pairs)


def _aligned(
    old: list[_Gist], new: list[_Gist], xs: range, ys: range, fields: int
) -> Iterator[tuple[int | None, int | None]]:
    """Pair the steps whose first `fields` fields agree. The steps between them are paired on one field fewer."""
    keys = [old[x][:fields] for x in xs], [new[y][:fields] for y in ys]
    opcodes = SequenceMatcher(None, *keys).get_opcodes() if keys[0] != keys[1] else [("equal", 0, len(xs), 0, len(ys))]
    for change, i, j, k, m in opcodes:
        if change == "equal":
            yield from zip(xs[i:j], ys[k:m], strict=True)
        elif change == "replace" and fields > 1:
            yield from _aligned(old, new, xs[i:j], ys[k:m], fields - 1)
        else:
            yield from [*((x, None) for x in xs[i:j]), *((None, y) for y in ys[k:m])]


def _steps_in(nodes: list[Node], depth: int) -> Iterator[Step]:
    """Yield the steps, without side calls. A subagent's follow the tool that started it, whenever they ran."""
    subagents = sorted((each for each in nodes if each.kind == "subagent"), key=lambda each: each.name)
    for node in [*(each for each in nodes if each.kind in ("turn", "call", "tool")), *subagents]:
        inner = depth + (node.kind == "subagent")
        yield _step(node, inner)
        children = node.children or []
        if node.kind == "call":  # Tools that run side by side start in any order.
            children = sorted(children, key=lambda tool: tool.place_in_reply or 0)
        yield from _steps_in(children, inner)


def _step(node: Node, depth: int) -> Step:
    step = Step(node.kind, node.id, node.step, depth, error=node.error, seconds=None if node.untimed else node.seconds)
    if node.kind == "call":
        step.text, step.cost_usd = node.text, node.cost_usd
        step.tokens = None if node.prompt_tokens is None else node.prompt_tokens + (node.completion_tokens or 0)
    elif node.kind == "tool":
        step.name, step.text, step.subject, step.result = node.name, as_text(node.arguments), node.subject, node.result
    else:
        step.kind, step.text = "task" if node.kind == "subagent" else "prompt", node.prompt
        step.name = "harness" if node.injected else node.name if node.kind == "subagent" else ""
    return step


def _gists(session: StoredSession, steps: list[Step], adapter: Adapter) -> list[_Gist]:
    """Return what is compared of each step. A session's own folder, and the ids that its agent made, are left out."""
    made = {each for step in steps for pattern in adapter.made_ids for each in re.findall(pattern, step.result)}
    own = sorted({session.summary.folder, session.project, *made} - {"", "/"}, key=len, reverse=True)
    own_words = re.compile("|".join(map(re.escape, own)) or "(?!)")

    def gist(step: Step) -> _Gist:
        text = "" if step.name == "harness" else own_words.sub("", step.text)
        result = adapter.lasting_part(step.result)
        return step.kind, step.name, text, own_words.sub("", result), own_words.sub("", step.error)

    return list(map(gist, steps))


def _side(reader: Reader, session: StoredSession, turns: list[Node]) -> Side:
    header = outline.header(reader, session)
    updated = datetime.fromisoformat(header.updated_at)
    going_on = (updated - datetime.fromisoformat(turn.started_at) for turn in turns if turn.seconds is None)
    seconds = sum(turn.seconds or 0 for turn in turns) + sum(each.total_seconds() for each in going_on)
    copied = {name: value for name, value in asdict(header).items() if name in Side.__struct_fields__}
    return Side(**copied, failures=header.failed_calls + header.failed_tool_calls, seconds=seconds)
