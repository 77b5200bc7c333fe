"""Attributes each capture to a session. It knows nothing of spans: the tracker takes its word."""

from collections.abc import Callable

from relay.model import observations as seen
from relay.model.captures import Attribution, Capture, HookCapture
from relay.model.messages import Reply, Request, history_key
from relay.model.observations import COMPACTION, Decoded, Origin
from relay.tracker.attribution.announcements import Announcement, Announcements, agreement
from relay.tracker.attribution.delegations import Delegations
from relay.tracker.attribution.session_keys import Match, Names, Owner, SessionKeys
from relay.tracker.attribution.side_calls import Activities, Activity
from relay.util.lru import Lru
from relay.util.structs import Struct, field

_LONGEST_HOLD = 10_000_000  # after the reply has ended
_LONGEST_LAG = 10_000_000  # of a hook behind the request that it announces


class _Exchange(Struct, eq=False):
    id: str
    request: Request
    parts: list[Decoded]
    attribution: Attribution = field(default_factory=Attribution)
    joined: Announcement | None = None
    rivals: list[Announcement] = []  # it is held while it could be any of these
    reply: Reply | None = None


class Attributor:
    """Owns what is known of all sessions at once, and the calls that wait for a hook to say whose they are."""

    def __init__(self, keys: SessionKeys, stored_agent: Callable[[str], str | None], default_agent: str = "") -> None:
        self.ignored_hooks = 0  # that only ended a session in which nothing had happened
        self._keys = keys
        self._activities = Activities(default_agent, stored_agent)
        self._names = Names(keys, lambda session: self._activities.of(session) is not None)
        self._announcements = Announcements()
        self._delegations = Delegations(keys)
        self._exchanges: dict[str, _Exchange] = {}
        self._held: list[_Exchange] = []
        self._early: dict[str, list[Decoded]] = {}  # the exchanges that may have overtaken their hooks
        self._in_background: Lru[str, _Exchange] = Lru(256)

    @property
    def held(self) -> list[Capture]:
        """List the captures that wait for a hook to say whose they are. Those that have a best guess come first."""
        waiting = [*(exchange.parts for exchange in self._held), *self._early.values()]
        return [part.capture for parts in waiting for part in parts]

    def place(self, decoded: Decoded) -> list[Decoded]:
        """Give a capture an attribution if it has none, and return what can now be recorded, in order."""
        if decoded.attribution.session:  # a close and a log's entry name their session themselves
            return [decoded]
        if self._keys.replay:
            self._names.keep_replay_apart(decoded.origin)
        match decoded.capture, decoded.observations[-1:]:
            case _, [seen.CallBegan(is_withheld=True) as began]:
                return self._withheld(decoded, began)
            case _, [seen.CallBegan() as began]:
                return self._request(decoded, began, may_wait=True)
            case _, [seen.CallEnded() as ended] if ended.exchange in self._early:
                self._early[ended.exchange].append(decoded)
                self._announcements.note_outcome(ended.reply, decoded.at, "")
                return []
            case _, [seen.CallEnded() as ended]:
                return self._response(decoded, ended)
            case _, [seen.ReplyFetched() as fetched]:
                return self._fetched(decoded, fetched.reply)
            case HookCapture(), _:
                return self._hook(decoded)
        return [decoded]

    def release_overdue(self, at: int | None) -> list[Decoded]:
        """Release the calls that have been held too long, or all of them if no time is given."""
        is_overdue = at is None or any(at - parts[0].at > _LONGEST_LAG for parts in self._early.values())
        released = self._release_early(only_announced=False) if is_overdue else []
        for exchange in list(self._held):
            if at is None or (exchange.reply and at - exchange.parts[-1].at > _LONGEST_HOLD):
                released += self._release(exchange, min(exchange.rivals, key=lambda rival: rival.taken), "order")
        return released

    def recall(self, placed: list[Decoded]) -> None:
        """Learn the open tool calls from earlier captures, since they are not among the stored keys."""
        self._delegations.recall(placed)

    def attribution_of(self, exchange: str) -> Attribution:
        return self._exchanges[exchange].attribution if exchange in self._exchanges else Attribution()

    def session_named_by(self, origin: Origin) -> str:
        owner, _ = self._names.owner_of(origin)
        return owner.session if owner else ""

    def _hook(self, decoded: Decoded) -> list[Decoded]:
        capture, origin = decoded.capture, decoded.origin
        owner, found_by = self._names.owner_of(origin)
        turns = (each for each in decoded.observations if isinstance(each, seen.TurnStarted))
        is_aside = any(turn.side and not turn.prompt for turn in turns)
        if owner is None and is_aside and (latest := self._activities.latest_of_wrapped_agent()):
            owner, found_by = Owner(latest.session), "timing"
        if owner is None:
            conversation = origin.identifiers.get("conversation_id")
            nameless = f"{origin.agent}-unnamed-{decoded.run.run}"
            owner, found_by = Owner(conversation or nameless, origin.subagent), "none"
        only_ends = all(isinstance(each, seen.SessionEnded | seen.TurnEnded) for each in decoded.observations)
        if only_ends and not (decoded.decisions or self._activities.of(owner.session)):
            self.ignored_hooks += 1
            return []
        activity = self._activities.touch(owner.session, origin.agent, capture.at)
        released: list[Decoded] = []
        repeats_wire, subject = False, owner
        for observation in decoded.observations:
            if not (owner.subagent or is_aside):
                activity.note(observation)
            if isinstance(observation, seen.SubagentSeen):
                subject = self._names.note_subagent(owner.session, observation)
            elif isinstance(observation, seen.CallAnnounced | seen.CallReported | seen.TurnEnded):
                report = observation if isinstance(observation, seen.CallReported) else None
                announced = self._announcements.withdraw(owner, origin.turn)
                released += self._release_matching(announced, report.reply if report else None)
                repeats_wire |= report is not None and (
                    self._announcements.repeats_wire(report, capture.at, owner.session) or self._is_in_flight(announced)
                )
                if isinstance(observation, seen.CallAnnounced) and not observation.only_without_wire:
                    self._announcements.announce(owner, origin.turn, observation, origin.identifiers)
        self._names.note_identifiers(subject, origin.identifiers)
        capture.attribution = Attribution(
            owner.session, origin.agent, owner.subagent, found_by, repeats_wire=repeats_wire
        )
        return [*released, decoded, *self._release_early(only_announced=True)]

    def _release_early(self, *, only_announced: bool) -> list[Decoded]:
        released: list[Decoded] = []
        for exchange, (request, *rest) in list(self._early.items()):
            began = request.observations[-1]
            assert isinstance(began, seen.CallBegan)
            if not only_announced or self._announcements.candidates(began.request, request.origin.identifiers, None)[0]:
                del self._early[exchange]
                released += self._request(request, began)
                released += [each for part in rest for each in self.place(part)]
        return released

    def _is_in_flight(self, late: Announcement | None) -> bool:
        """Tell whether the request came before the hook that announces it, and is still being answered."""
        if late is None or late.taken or not late.call.routed:
            return False
        unjoined = (each.request for each in self._exchanges.values() if not each.joined)
        return any(history_key(request.history) == late.history for request in unjoined)

    def _release_matching(self, announcement: Announcement | None, reported: Reply | None) -> list[Decoded]:
        """Release the held request whose reply best fits the hook's report. That tells identical requests apart."""
        held = [each for each in self._held if announcement in each.rivals]
        if not (announcement and held) or announcement.taken:
            return []
        best = max(held, key=lambda each: agreement(reported, each.reply))
        return self._release(best, announcement, "content")

    def _release(self, exchange: _Exchange, announcement: Announcement, found_by: str) -> list[Decoded]:
        self._held.remove(exchange)
        exchange.rivals = []
        self._join(exchange, announcement, found_by)
        if exchange.reply:
            self._finish(exchange, exchange.reply)
        return exchange.parts

    def _withheld(self, decoded: Decoded, began: seen.CallBegan) -> list[Decoded]:
        """Attribute a stopped request at once, since no reply will come to tell it from its rivals."""
        placed = self._request(decoded, began)
        exchange = self._exchanges.pop(began.exchange)
        return placed or self._release(exchange, min(exchange.rivals, key=lambda rival: rival.taken), "order")

    def _request(self, decoded: Decoded, began: seen.CallBegan, *, may_wait: bool = False) -> list[Decoded]:
        origin = decoded.origin
        self._exchanges[began.exchange] = exchange = _Exchange(began.exchange, began.request, [decoded])
        owner, found_by = self._names.owner_of(origin)
        conversation = origin.identifiers.get("conversation_id")
        if owner is None and conversation and not origin.common_session:
            known, owner, found_by = None, Owner(conversation, origin.subagent), "conversation_id"
        else:
            known = owner
        if owner and _is_named_by_task(decoded) and len(began.request.history) == 1:
            owner = self._names.starting_task(owner, origin.subagent, began.exchange)
        if began.request.side or began.request.compacts:  # no hook announces these
            self._assign_aside(exchange, began, owner, found_by)
            return [decoded]
        candidates, evidence = self._announcements.candidates(began.request, origin.identifiers, known)
        if origin.side and not known and evidence == "order":
            candidates = []
        if len(candidates) > 1:
            self._assign(exchange, Match(candidates[len(self._held) % len(candidates)].owner, "order"))
            exchange.rivals = candidates
            self._held.append(exchange)
            return []
        if candidates:
            self._join(exchange, candidates[0], found_by if candidates[0].owner == known else evidence)
            return [decoded]
        if may_wait and self._early and not owner:  # It may continue one of those.
            return self._wait_for_hook(exchange)
        found = self._within_named(decoded, began, owner, found_by) if owner else self._of_unnamed(decoded, began)
        if may_wait and origin.is_announced and found.by == "none":
            return self._wait_for_hook(exchange)
        self._assign(exchange, found)
        self._names.note_identifiers(found.owner, {k: v for k, v in origin.identifiers.items() if k != "request_id"})
        return [decoded]

    def _wait_for_hook(self, exchange: _Exchange) -> list[Decoded]:
        self._early[exchange.id] = self._exchanges.pop(exchange.id).parts
        return []

    def _assign_aside(self, exchange: _Exchange, began: seen.CallBegan, owner: Owner | None, found_by: str) -> None:
        decoded, side = exchange.parts[0], began.request.side or COMPACTION
        if owner is None and (session := decoded.origin.common_session):
            owner, found_by = self._names.owner_called(session), "session_id"
        elif owner is None and began.request.compacts:
            found = self._of_unnamed(decoded, began)
            owner, found_by = found.owner, found.by
            side = "" if found_by == "none" else side  # there is no conversation for it to be beside
        elif owner is None:  # thousands of embeddings must not be thousands of sessions
            owner, found_by = Owner(f"side-calls-{decoded.run.run}"), "run"
        self._assign(exchange, Match(owner, found_by, side))

    def _within_named(self, decoded: Decoded, began: seen.CallBegan, owner: Owner, found_by: str) -> Match:
        """Find the conversation within a named session, since a program may give one session id to all its agents."""
        origin = decoded.origin
        side = "" if origin.quotes else origin.side  # a caller that names its session may quote what it likes
        named = Match(owner, found_by, side)
        if origin.agent or owner.subagent or side:  # an agent's own ids are complete
            return named
        if self._delegations.has_children(owner.session):
            request = began.request
            found = self._by_previous_response(decoded, request) or self._by_history(decoded, request, owner.session)
            if found and found.owner.session == owner.session:
                return found if found.owner.subagent else named
        return self._delegated(decoded, began, owner.session) or named

    def _of_unnamed(self, decoded: Decoded, began: seen.CallBegan) -> Match:
        """Find the conversation of a request that names none, by the rules of docs/programs.md in their order."""
        origin, request = decoded.origin, began.request
        if origin.common_session:
            return self._activities.side_call_of(decoded, request) or self._by_common_header(decoded, began)
        for rule in (self._by_previous_response, self._activities.side_call_of, self._by_history):
            if found := rule(decoded, request):
                return found
        may_be_delegated = not (origin.side or origin.subagent or request.compacts)
        if may_be_delegated and (found := self._delegated(decoded, began)):
            return found
        return Match(Owner(began.exchange, origin.subagent), "none", "" if origin.quotes else origin.side)

    def _by_common_header(self, decoded: Decoded, began: seen.CallBegan) -> Match:
        origin = decoded.origin
        parent = self._names.owner_called(origin.common_parent) if origin.common_parent else None
        if parent and (child := self._names.adopt(origin.common_session, parent)):
            call = self._delegations.claim(decoded, began.request, parent.session)
            spawned_by = call.signature if call and call.owner == parent else ""
            return Match(child, "subagent_id", parent=parent.subagent, spawned_by=spawned_by)
        owner = self._names.owner_called(origin.common_session)
        owner = Owner(owner.session, origin.subagent or owner.subagent)
        return self._within_named(decoded, began, owner, "subagent_id" if owner.subagent else "session_id")

    def _by_previous_response(self, decoded: Decoded, request: Request) -> Match | None:
        owner = self._keys.find("response", request.previous_response) if request.previous_response else None
        return Match(owner, "previous_response_id", decoded.origin.side) if owner else None

    def _by_history(self, decoded: Decoded, request: Request, within: str = "") -> Match | None:
        origin = decoded.origin
        if owner := self._keys.claim_history(request, decoded.at, within):
            return Match(Owner(owner.session, origin.subagent or owner.subagent), "history", origin.side)
        for message in request.history:
            if message.extras.compaction_id and (owner := self._keys.find(COMPACTION, message.extras.compaction_id)):
                return Match(owner, "history", origin.side)
        return None

    def _delegated(self, decoded: Decoded, began: seen.CallBegan, within: str = "") -> Match | None:
        if (call := self._delegations.claim(decoded, began.request, within)) is None:
            return None
        child = Owner(call.owner.session, began.exchange)
        return Match(child, "delegation", parent=call.owner.subagent, spawned_by=call.signature)

    def _join(self, exchange: _Exchange, announcement: Announcement, found_by: str) -> None:
        exchange.joined, announcement.taken = announcement, True
        activity = self._assign(exchange, Match(announcement.owner, found_by), announcement.call.key)
        self._activities.note_client(activity, exchange.parts[0].client)

    def _assign(self, exchange: _Exchange, found: Match, joins: str | None = None) -> Activity:
        owner, found_by, side, parent, spawned_by = found
        capture, origin = exchange.parts[0].capture, exchange.parts[0].origin
        activity = self._activities.touch(owner.session, "" if origin.quotes else origin.agent, capture.at)
        exchange.attribution = Attribution(
            owner.session, activity.agent, owner.subagent, found_by, joins, side, parent=parent, spawned_by=spawned_by
        )
        if not side:
            self._delegations.note_request(owner, exchange.request)
        for part in exchange.parts:
            part.capture.attribution = exchange.attribution
        last = next((each for each in reversed(exchange.request.history) if each.role != "system"), None)
        if last and last.role == "user" and last.texts and joins is None and not (side or owner.subagent):
            activity.note_prompt(last.texts[-1])
        return activity

    def _response(self, decoded: Decoded, ended: seen.CallEnded) -> list[Decoded]:
        exchange = self._exchanges.pop(ended.exchange, None)
        if exchange is None:  # its request was lost, and counted
            return []
        exchange.reply = ended.reply
        exchange.parts.append(decoded)
        decoded.capture.attribution = exchange.attribution
        if exchange.rivals:
            return []
        self._finish(exchange, ended.reply)
        return [decoded]

    def _fetched(self, decoded: Decoded, reply: Reply) -> list[Decoded]:
        """Attribute the first fetch that has a call's result. Asking again costs nothing and tells nothing."""
        has_result = reply.id and not reply.is_pending and (reply.status or 0) < 300 and reply.finish_reason
        owner = self._keys.find("background", reply.id) if has_result else None
        if not (owner and owner.session):
            return []
        self._keys.note(Owner(""), "background", reply.id)
        decoded.capture.attribution = Attribution(owner.session, subagent=owner.subagent, found_by="response_id")
        if exchange := self._in_background.pop(reply.id):
            self._finish(exchange, reply)
        return [decoded]

    def _finish(self, exchange: _Exchange, reply: Reply) -> None:
        attribution, at = exchange.attribution, exchange.parts[-1].capture.at
        owner = Owner(attribution.session, attribution.subagent)
        self._announcements.note_outcome(reply, at, owner.session)
        if exchange.joined and reply.error:
            exchange.joined.taken = False  # the agent's HTTP client may try again with no new hook
        if reply.is_pending and reply.id:
            self._keys.note(owner, "background", reply.id)
            self._in_background.put(reply.id, exchange)
        if compaction := reply.message.extras.compaction_id:
            self._keys.note(owner, COMPACTION, compaction)
        if attribution.side:
            return
        if _is_named_by_task(exchange.parts[0]) and not reply.error:
            self._names.note_reply_to(owner)
        if not exchange.joined and not reply.error:
            self._activities.touch(owner.session, "", at).note_answer(reply.message.text)
            self._delegations.note_reply(owner, exchange.parts[0], exchange.request, reply, at)
        if reply.id and (reply.can_be_continued or exchange.request.is_threaded):
            self._keys.note(owner, "response", reply.id)
        is_named = attribution.found_by in ("session_id", "subagent_id")
        is_told_by_id = is_named and not self._delegations.has_children(owner.session)
        if not (is_told_by_id or (exchange.joined and reply.error)):
            self._keys.note_history(owner, exchange.request, reply, at)


def _is_named_by_task(request: Decoded) -> bool:
    return any(isinstance(each, seen.SubagentSeen) and each.is_named_by_task for each in request.observations)
