"""Finds the recorded call that a request repeats, and tells how they differ.

Folders, dates and ids make every request new. What repeats exactly is its *trail*: the text and the tool calls that
the model wrote in its history, since those came from the recording. Calls with one trail are told apart by their
prompts, then by a program's model, system prompt, tools and parameters, then by the words that follow the trail, then
by their order.
"""

import re
from collections import defaultdict
from typing import NamedTuple

from relay.model.messages import MASK, Media, Message, Request, after_last_reply, digest
from relay.model.parts import common_length, excerpts, text_of
from relay.policy.replay.places import Places
from relay.policy.replay.recording import RecordedCall
from relay.spec.adapter import Adapter
from relay.util.jsonio import as_text
from relay.util.text import plural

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
    """Compare two texts. A masked secret in the recorded one stands for any text."""
    first, *rest = recorded.split(MASK)
    if not rest or not now.startswith(first):
        return recorded == now
    at = len(first)
    for piece in rest[:-1]:
        if (found := now.find(piece, at)) < 0:
            return False
        at = found + len(piece)
    return now[at:].endswith(rest[-1])


def _name_of(media: Media) -> str:
    return MASK if MASK in media.data else f"[{media.kind} {media.url or digest(media.data).hex()[:8]}]"


def _setup_of(request: Request) -> tuple[str, ...]:
    tools = (f"{tool.name}: {text_of(tool)}" for tool in request.tools)
    parameters = {
        key: value for key, value in sorted(request.parameters.items()) if not _NO_PART_OF_THE_SETUP.fullmatch(key)
    }
    return request.model, "\n".join(each.text for each in request.system), "\n".join(tools), as_text(parameters)


class Matcher:
    """Owns which recorded calls have been used, and how the requests that used them differed."""

    def __init__(self, calls: list[RecordedCall], adapter: Adapter, places: Places, *, is_agent: bool) -> None:
        self.used: set[RecordedCall] = set()
        self.drifts: dict[Difference, None] = {}
        self._calls = calls
        self._adapter = adapter
        self._places = places
        self._is_agent = is_agent
        self._harness = adapter.injected_prefixes + adapter.compaction_prefixes
        self.given_ids = {tool.id for stored in calls for tool in stored.call.reply.message.tool_requests if tool.id}
        self._marks: dict[bytes, tuple[str, ...]] = {}
        self._cues = {stored: self.cue_of(stored.call.request) for stored in calls}
        self._by_key: defaultdict[object, list[RecordedCall]] = defaultdict(list)
        for stored, cue in self._cues.items():
            if stored.call.request.incomplete and not stored.call.side:  # a hook has cut its tools
                self._cues[stored] = cue = cue._replace(has_tools=True)
            self._by_key[cue.key].append(stored)

    def cue_of(self, request: Request) -> Cue:
        trail = [mark for message in request.history if message.role == "assistant" for mark in self._marks_of(message)]
        tail = request.history[after_last_reply(request.history) :]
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

    def match_main(self, cue: Cue) -> RecordedCall | None:
        """Find the main call that a request repeats, or a program's side call, such as an embedding."""
        alike = (stored for stored in self.rivals(cue) if not (stored.call.side and self._is_agent))
        same = [stored for stored in alike if is_same(self._cues[stored].prompts, cue.prompts)]
        return min(same, key=lambda each: (len(self.setup_drift(each, cue)), -self._likeness(each, cue)), default=None)

    def setup_drift(self, stored: RecordedCall, cue: Cue) -> list[Difference]:
        parts = zip(SETUP, self._cues[stored].setup, cue.setup, strict=False)
        return [
            Difference.between(f"the {what} changed", old, new) for what, old, new in parts if not is_same(old, new)
        ]

    def rivals(self, cue: Cue) -> list[RecordedCall]:
        """Return the unused recorded calls that have this trail."""
        unused = [stored for stored in self._by_key.get(cue.key, ()) if stored.is_playable and stored not in self.used]
        if cue.is_threaded:
            return unused
        # A client may use threads one day and not the next. It could make nothing of a thread's refusal then.
        return [stored for stored in unused if not (stored.call.error and stored.call.request.is_threaded)]

    def match_side(self, cue: Cue, purpose: str) -> RecordedCall | None:
        sides = (stored for stored in self.rivals(cue) if stored.call.side)
        alike = [each for each in sides if each.call.side == purpose or self._likeness(each, cue) >= _LEAST_LIKENESS]
        return max(alike, key=lambda stored: self._likeness(stored, cue), default=None)

    def was_cut_off(self, cue: Cue) -> bool:
        """Tell whether the recording's own agent gave up this call, or ended before its subagent could make it."""
        broken = (stored for stored in self._by_key.get(cue.key, ()) if not stored.is_playable)
        if any(is_same(self._cues[stored].prompts, cue.prompts) for stored in broken):
            return True
        lasts = {stored.conversation: stored for stored in self._calls}.values()
        asked = {tool.id for stored in lasts if stored.call.speaker for tool in stored.call.reply.message.tool_requests}
        return not asked.isdisjoint(cue.trail[-1:])

    def unused(self) -> list[RecordedCall]:
        return [stored for stored in self._calls if stored.is_required and stored not in self.used]

    def _likeness(self, stored: RecordedCall, cue: Cue) -> float:
        words = self._cues[stored].words
        return len(words & cue.words) / (len(words | cue.words) or 1)

    def difference(self, cue: Cue) -> Difference:
        """Explain why nothing matches."""
        with_trail = self._by_key.get(cue.key, ())
        alike = [stored for stored in with_trail if stored not in self.used and not stored.call.error]
        stored = next((each for each in alike if each.is_required), alike[0] if alike else None)
        if stored and not is_same(prompts := self._cues[stored].prompts, cue.prompts):
            return Difference.between(f"{stored.name} had another prompt", prompts, cue.prompts)
        if broken := next((stored for stored in with_trail if not stored.is_playable), None):
            # The error may quote content, so it stays out of the part that is stored with the decision.
            return Difference(f"{broken.name} has no whole reply in the recording", broken.call.error or "none came")
        if not (unused := self.unused()):
            return Difference("a call came after the last one that was recorded", "", cue.prompts[-200:])
        nearest = max(unused, key=lambda stored: common_length(self._cues[stored].trail, cue.trail))
        trail = self._cues[nearest].trail
        if trail == cue.trail:
            return Difference(f"{nearest.name} offered {'no ' if cue.has_tools else ''}tools, unlike this call")
        what = f"a call's history is not that of {nearest.name}, in what the model had said"
        return Difference.between(what, " | ".join(trail), " | ".join(cue.trail))

    def compare_results(self, call: str, earlier: Request, request: Request) -> None:
        """Note the tool results that differ from those before `call`, and learn the ids that the agent made anew."""
        names = {tool.id: tool.name for message in request.history[-50:] for tool in message.tool_requests}
        recorded, now = _results(earlier), _results(request)
        if {each.tool_id for each in recorded} == {each.tool_id for each in now}:  # parallel tools end in any order
            recorded, now = (sorted(results, key=lambda each: each.tool_id) for results in (recorded, now))
        if len(recorded) != len(now):
            had = plural(len(recorded), "tool result")
            self.drifts[Difference(f"{call} had {had} before it, and now has {len(now)}")] = None
        for old, new in zip(recorded, now, strict=False):
            for pattern in self._adapter.made_ids:
                for pair in zip(re.findall(pattern, old.text), re.findall(pattern, new.text), strict=False):
                    self._places.note_id(*pair)
            gists = [self._places.neutral(self._adapter.lasting_part(each.text)) for each in (old, new)]
            if not is_same(*gists):
                name = names.get(new.tool_id) or new.tool_name or "a tool"
                self.drifts[Difference.between(f"{name} gave another result, before {call}", *gists)] = None


def _results(request: Request) -> list[Message]:
    return [message for message in request.history[after_last_reply(request.history) :] if message.role == "tool"]
