"""Subagents: each goes beneath the tool call that spawned it.

Agents announce a subagent without naming that call. When several could be it, the subagent's observations wait here
until its own request or the call's result settles the matter. For a program's subagent, attribution has found the call.
"""

from relay.model.messages import Message, text_message
from relay.model.observations import CallBegan, CallLogged, Decoded, Observation, SubagentSeen
from relay.model.spans import Span, Subagent, ToolCall
from relay.spec.adapter import Spawn
from relay.tracker.spans import Conversation, Prunable, SpanKey, Spans
from relay.util.structs import Struct

Backlog = list[tuple[Decoded, Observation]]


class _Offer(Struct, eq=False):
    conversation: Conversation
    tool: ToolCall
    spawn: Spawn
    child: str = ""


class _Newcomer(Struct):
    id: str
    at: int
    parent: str | None = None
    role: str = ""
    goal: str = ""
    hooked: bool = False
    tool_id: str = ""
    spawned_by: str = ""  # see `Attribution`
    task: Message | None = None  # its first request's words, if no agent says what its goal is
    answer_tools: tuple[str, ...] = ()
    hints: set[str] = set()
    backlog: Backlog = []


class Subagents:
    """Owns the subagents' conversations, and those that wait for a place."""

    def __init__(self, spans: Spans, root: Conversation) -> None:
        self.conversations: Prunable[Conversation] = Prunable()
        self.conversations[""] = root
        self._spans = spans
        self._offers: list[_Offer] = []
        self._newcomers: dict[str, _Newcomer] = {}
        # Each has its spawning call and its answer tools, until that call ends.
        self._delegated: dict[Conversation, tuple[ToolCall, tuple[str, ...]]] = {}

    @property
    def any_unplaced(self) -> bool:
        return bool(self._newcomers)

    def note_tool(self, decoded: Decoded, conversation: Conversation, tool: ToolCall, child: str) -> None:
        """Note a tool call that may start subagents: when it is first known, and when its result names its `child`."""
        spawn = self._spans.adapter_of(decoded).spawn(tool.request)
        if child and child not in self.conversations:
            self._offers = [each for each in self._offers if each.tool is not tool]
            self._offers.append(_Offer(conversation, tool, spawn or Spawn(), child))
        elif spawn and not child:
            self._offers.append(_Offer(conversation, tool, spawn))

    def withdraw_offers(self, conversation: Conversation) -> None:
        self._offers = [each for each in self._offers if each.conversation is not conversation or each.child]

    def note(self, decoded: Decoded, seen: SubagentSeen) -> None:
        agent_id = decoded.attribution.subagent if seen.is_named_by_task else seen.id
        if agent_id not in self.conversations:
            newcomer = self._newcomers.setdefault(agent_id, _Newcomer(agent_id, seen.since or decoded.at))
            parent = decoded.attribution.subagent if seen.spawned_by_sender else seen.parent
            newcomer.parent = newcomer.parent if parent is None else parent
            newcomer.role, newcomer.goal = newcomer.role or seen.role, newcomer.goal or seen.goal
            newcomer.tool_id = newcomer.tool_id or seen.tool_id
            newcomer.hints.update(seen.hints)
            newcomer.hooked |= decoded.is_hook

    def is_expected(self, agent_id: str) -> bool:
        return agent_id in self._newcomers or any(offer.child == agent_id for offer in self._offers)

    def postpone(self, agent_id: str, decoded: Decoded, observation: Observation) -> None:
        newcomer = self._newcomers.setdefault(agent_id, _Newcomer(agent_id, decoded.at))
        newcomer.backlog.append((decoded, observation))
        if isinstance(observation, CallBegan | CallLogged):
            asked = [each for each in observation.request.history if each.role == "user"][-1:]
            newcomer.hints.update(text.strip() for message in asked for text in message.texts)
            if decoded.attribution.parent is not None:
                newcomer.parent, newcomer.spawned_by = decoded.attribution.parent, decoded.attribution.spawned_by
                newcomer.task = asked[0] if asked else None
                newcomer.answer_tools = decoded.origin.answer_tools

    def place_next(self, *, force: bool) -> Backlog | None:
        """Place one subagent if that is possible, and return the observations that waited for it."""
        for newcomer in self._newcomers.values():
            if found := self._find_spawner(newcomer, force):
                self._place(newcomer, *found)
                return newcomer.backlog
        return None

    def _find_spawner(self, newcomer: _Newcomer, force: bool) -> tuple[_Offer | None, str] | None:
        tool_id = newcomer.tool_id or None
        if named := [each for each in self._offers if each.child == newcomer.id or each.tool.request.id == tool_id]:
            return named[0], "identifier"
        if delegating := self._delegating_call(newcomer):
            return delegating, "content"
        spawner = (self._spans.attribution.spawners or {}).get(newcomer.id)
        if known := [each for each in self._offers if each.tool.request.id == spawner]:
            return known[0], "content"
        has_early_tools = any(conversation.early_tools for conversation in self.conversations.data.values())
        if not force and (newcomer.parent in self._newcomers or has_early_tools):
            return None
        offers = [each for each in self._offers if newcomer.parent in (None, each.conversation.agent_id)]
        offers = [each for each in offers if not (each.child or each.tool.error)]
        matching = [each for each in offers if newcomer.hints.intersection(each.spawn.hints)]
        offers = [each for each in matching or offers if matching or not each.spawn.several or each.tool.ended is None]
        running = [each for each in offers if each.tool.id and each.tool.ended is None]
        offers = running if running and all(each.spawn.several for each in offers) else offers
        if len(offers) == 1:
            return offers[0], "content" if matching else "the only call that could have spawned it"
        if offers:
            will_be_named = all(each.spawn.result_names_child for each in offers)
            return (offers[0], "order") if force or (newcomer.backlog and not will_be_named) else None
        parent = self.conversations.get(newcomer.parent or "", self.conversations[""])
        if len(parent.waiting) == 1:
            return _Offer(parent, parent.waiting[0], Spawn(several=True)), "the only tool call that was open"
        return None, "none"

    def _delegating_call(self, newcomer: _Newcomer) -> _Offer | None:
        if not newcomer.spawned_by or (conversation := self.conversations.get(newcomer.parent or "")) is None:
            return None
        same = [tool for tool in conversation.waiting if tool.request.signature == newcomer.spawned_by]
        if not same:
            return None
        tool = min(same, key=lambda each: len(each.children))  # identical calls get one subagent each
        newcomer.role = newcomer.role or tool.name
        return _Offer(conversation, tool, Spawn(several=True))

    def _place(self, newcomer: _Newcomer, offer: _Offer | None, found_by: str) -> None:
        tool = self._spans.start_tool(offer.tool) if offer else None
        del self._newcomers[newcomer.id]
        if offer and not offer.spawn.several:
            self._offers.remove(offer)
        goal = newcomer.goal or (offer.spawn.goal if offer else "")
        title = offer.spawn.title if offer else ""
        parent_conversation = self.conversations.get(newcomer.parent or "", self.conversations[""])
        parent: Span = tool or self._spans.task_of(parent_conversation, newcomer.at)
        span = Subagent(
            name=newcomer.role or title[:80] or "subagent",
            title=title,
            started=max(newcomer.at, parent.started),
            parent=parent,
            prompt=text_message("user", goal) if goal else newcomer.task,
            agent_id=newcomer.id,
            found_by=found_by,
        )
        self._spans.start(span, SpanKey("subagent", newcomer.at, newcomer.id))
        conversation = Conversation(newcomer.id, span, hooked=newcomer.hooked, unsent_prompt=goal.strip() or None)
        self.conversations[newcomer.id] = conversation
        self._spans.trace.subagents += 1
        if tool and newcomer.task:
            self._delegated[conversation] = tool, newcomer.answer_tools

    def take_returned(self) -> list[Conversation]:
        """Return a program's subagents that failed or answered through a tool, once their parent has gone on."""
        returned = []
        for conversation, (tool, answer_tools) in list(self._delegated.items()):
            if tool.ended is None:
                continue
            del self._delegated[conversation]
            works_on = conversation.calls or any(each.name not in answer_tools for each in conversation.waiting)
            if conversation.open_task and conversation.last_call and not works_on:
                conversation.finished_at = conversation.last_call.ended
                returned.append(conversation)
        return returned

    def wake(self, conversation: Conversation, at: int) -> None:
        conversation.finished_at = None
        if isinstance(before := conversation.task, Subagent) and before.ended is not None:
            again = Subagent(
                name=before.name, started=at, parent=before.parent, agent_id=before.agent_id, found_by=before.found_by
            )
            again.title = before.title or (before.prompt.text if before.prompt else "")
            conversation.task = self._spans.start(again, SpanKey("subagent", at, before.agent_id))
            conversation.unsent_prompt = None
