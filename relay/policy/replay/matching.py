"""Finds the take that a request repeats.

Folders, dates and ids make every request new. What repeats exactly is its *trail*: the text and the tool calls that
the model wrote in its history, since those came from the recording. Takes with one trail are told apart by their
prompts, then by a program's model, system prompt, tools and parameters, then by the words that follow the trail, then
by their order.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from relay.model.messages import MASK, Media, Message, Request, after_last_reply, digest
from relay.policy.replay.places import Places
from relay.policy.replay.recording import Take
from relay.query.requests import common_length, excerpts, text_of
from relay.spec.adapter import Adapter
from relay.util.jsonio import as_text

SETUP = ("model", "system prompt", "tools", "parameters")
_NO_PART_OF_THE_SETUP = re.compile(r"model|stream.*|metadata|user|safety_identifier|conversation|thread|.*_(id|key)")
_LEAST_LIKENESS = 0.5  # of a side call whose purpose is not known


class Cue(NamedTuple):
    trail: tuple[str, ...]
    has_tools: bool
    prompts: str
    words: frozenset[str]
    setup: tuple[str, ...]  # as `SETUP` names its parts; empty for an agent, whose own changes with the folder and day
    is_threaded: bool

    @property
    def key(self) -> tuple[bool, tuple[str, ...]]:
        return self.has_tools, self.trail


class Difference(NamedTuple):
    what: str
    recorded: str = ""
    now: str = ""

    @classmethod
    def between(cls, what: str, recorded: str, now: str) -> "Difference":
        return cls(what, *excerpts(recorded, now))


def is_same(recorded: str, now: str) -> bool:
    """A masked secret stands for any text."""
    first, *rest = recorded.split(MASK)
    if not rest or not now.startswith(first):
        return recorded == now
    at = len(first)
    for piece in rest[:-1]:
        if (found := now.find(piece, at)) < 0:
            return False
        at = found + len(piece)
    return now[at:].endswith(rest[-1])


def tail_of(request: Request) -> Sequence[Message]:
    return request.history[after_last_reply(request.history) :]


def _name_of(media: Media) -> str:
    return MASK if MASK in media.data else f"[{media.kind} {media.url or digest(media.data).hex()[:8]}]"


def _setup_of(request: Request) -> tuple[str, ...]:
    tools = (f"{tool.name}: {text_of(tool)}" for tool in request.tools)
    parameters = {
        key: value for key, value in sorted(request.parameters.items()) if not _NO_PART_OF_THE_SETUP.fullmatch(key)
    }
    return request.model, "\n".join(each.text for each in request.system), "\n".join(tools), as_text(parameters)


class Matcher:
    """Owns which takes have been used."""

    def __init__(self, takes: list[Take], adapter: Adapter, places: Places, *, is_agent: bool) -> None:
        self.used: set[Take] = set()
        self._takes = takes
        self._places = places
        self._is_agent = is_agent
        self._harness = adapter.injected_prefixes + adapter.compaction_prefixes
        self.given_ids = {tool.id for take in takes for tool in take.call.reply.message.tool_requests if tool.id}
        self._marks: dict[bytes, tuple[str, ...]] = {}
        self._cues = {take: self.cue_of(take.call.request) for take in takes}
        self._by_key: defaultdict[object, list[Take]] = defaultdict(list)
        for take, cue in self._cues.items():
            if take.call.request.incomplete and not take.call.side:  # a hook has cut its tools
                self._cues[take] = cue = cue._replace(has_tools=True)
            self._by_key[cue.key].append(take)

    def cue_of(self, request: Request) -> Cue:
        trail = [mark for message in request.history if message.role == "assistant" for mark in self._marks_of(message)]
        tail = tail_of(request)
        # An agent's earlier prompts were checked as they came. A program may have written them just now.
        asked = [each for each in (tail if self._is_agent else request.history) if each.role == "user"]
        typed = [text.strip() for each in asked for text in each.texts if not text.lstrip().startswith(self._harness)]
        typed += [_name_of(item) for each in asked for item in each.media]
        words = re.findall(r"\w+", self._places.neutral(" ".join(message.text for message in tail)))
        prompts = self._places.neutral("\n".join(filter(None, typed)))
        setup = () if self._is_agent else tuple(map(self._places.neutral, _setup_of(request)))
        trail = [request.previous_response, *trail] if request.previous_response else trail
        return Cue(tuple(trail), bool(request.tools), prompts, frozenset(words), setup, request.is_threaded)

    def _marks_of(self, message: Message) -> tuple[str, ...]:
        if message.key not in self._marks:
            text = message.text.strip()
            tools = (
                tool.id if tool.id in self.given_ids else f"{tool.name}({as_text(tool.arguments)})"
                for tool in message.tool_requests
            )
            marks = filter(None, ["" if text.startswith(self._harness) else text, *tools])
            self._marks[message.key] = tuple(map(self._places.neutral, marks))
        return self._marks[message.key]

    def main_take(self, cue: Cue) -> Take | None:
        """A program's side calls, such as embeddings, are held to their prompts too."""
        alike = (take for take in self.rivals(cue) if not (take.call.side and self._is_agent))
        same = [take for take in alike if is_same(self._cues[take].prompts, cue.prompts)]
        return min(same, key=lambda take: (len(self.setup_drift(take, cue)), -self._likeness(take, cue)), default=None)

    def setup_drift(self, take: Take, cue: Cue) -> list[Difference]:
        parts = zip(SETUP, self._cues[take].setup, cue.setup, strict=False)
        return [
            Difference.between(f"the {what} changed", old, new) for what, old, new in parts if not is_same(old, new)
        ]

    def rivals(self, cue: Cue) -> list[Take]:
        """The unused takes with its trail."""
        unused = [take for take in self._by_key.get(cue.key, ()) if take.is_playable and take not in self.used]
        if cue.is_threaded:
            return unused
        # A client may use threads one day and not the next. It could make nothing of a thread's refusal then.
        return [take for take in unused if not (take.call.error and take.call.request.is_threaded)]

    def side_take(self, cue: Cue, purpose: str) -> Take | None:
        alike = [
            take
            for take in self.rivals(cue)
            if take.call.side and (take.call.side == purpose or self._likeness(take, cue) >= _LEAST_LIKENESS)
        ]
        return max(alike, key=lambda take: self._likeness(take, cue), default=None)

    def was_cut_off(self, cue: Cue) -> bool:
        """Whether the recording's own agent gave up this call, or ended before its subagent could make it."""
        if any(
            not take.is_playable and is_same(self._cues[take].prompts, cue.prompts)
            for take in self._by_key.get(cue.key, ())
        ):
            return True
        lasts = {take.conversation: take for take in self._takes}.values()
        asked = {tool.id for take in lasts if take.call.speaker for tool in take.call.reply.message.tool_requests}
        return not asked.isdisjoint(cue.trail[-1:])

    def unused(self) -> list[Take]:
        return [take for take in self._takes if take.is_required and take not in self.used]

    def _likeness(self, take: Take, cue: Cue) -> float:
        words = self._cues[take].words
        return len(words & cue.words) / (len(words | cue.words) or 1)

    def difference(self, cue: Cue) -> Difference:
        """Why nothing matches."""
        alike = [take for take in self._by_key.get(cue.key, ()) if take not in self.used and not take.call.error]
        take = next((each for each in alike if each.is_required), alike[0] if alike else None)
        if take and not is_same(prompts := self._cues[take].prompts, cue.prompts):
            return Difference.between(f"{take.name} had another prompt", prompts, cue.prompts)
        if broken := next((take for take in self._by_key.get(cue.key, ()) if not take.is_playable), None):
            # The error may quote content, so it stays out of the part that is stored with the decision.
            return Difference(f"{broken.name} has no whole reply in the recording", broken.call.error or "none came")
        if not (unused := self.unused()):
            return Difference("a call came after the last one that was recorded", "", cue.prompts[-200:])
        nearest = max(unused, key=lambda take: common_length(self._cues[take].trail, cue.trail))
        trail = self._cues[nearest].trail
        if trail == cue.trail:
            return Difference(f"{nearest.name} offered {'no ' if cue.has_tools else ''}tools, unlike this call")
        what = f"a call's history is not that of {nearest.name}, in what the model had said"
        return Difference.between(what, " | ".join(trail), " | ".join(cue.trail))
