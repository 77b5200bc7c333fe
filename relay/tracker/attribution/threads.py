"""Finds the conversation of a request that no hook announced."""

from typing import NamedTuple

from relay.model.messages import Request
from relay.model.observations import COMPACTION, CallBegan, Decoded
from relay.tracker.attribution.delegations import Delegations
from relay.tracker.attribution.names import Names
from relay.tracker.attribution.session_keys import Owner, SessionKeys
from relay.tracker.attribution.side_calls import SideCalls


class Found(NamedTuple):
    owner: Owner
    by: str
    side: str = ""
    parent: str | None = None  # these two as in `Attribution`
    spawned_by: str = ""


class Threads:
    """Tries the rules of docs/programs.md in their order. What they go by is kept elsewhere."""

    def __init__(self, keys: SessionKeys, names: Names, side_calls: SideCalls, delegations: Delegations) -> None:
        self._keys = keys
        self._names = names
        self._side_calls = side_calls
        self._delegations = delegations

    def of_named(self, decoded: Decoded, began: CallBegan, owner: Owner, found_by: str) -> Found:
        """A program may give one session id to all its agents, so the id does not say which of them calls."""
        origin = decoded.origin
        side = "" if origin.quotes else origin.side  # a caller that names its session may quote what it likes
        named = Found(owner, found_by, side)
        if origin.agent or owner.subagent or side:  # an agent's own ids are complete
            return named
        if self._delegations.has_children(owner.session):
            continued = self._continued(decoded, began.request, owner.session)
            if continued:
                return continued if continued.owner.subagent else named
        return self._delegated(decoded, began, owner.session) or named

    def of_unnamed(self, decoded: Decoded, began: CallBegan) -> Found:
        origin, request = decoded.origin, began.request
        if origin.common_session:
            return self._beside(decoded, request) or self._by_common_header(decoded, began)
        for rule in (self._by_previous_response, self._beside, self._by_history):
            if found := rule(decoded, request):
                return found
        may_be_delegated = not (origin.side or origin.subagent or request.compacts)
        if may_be_delegated and (found := self._delegated(decoded, began)):
            return found
        return Found(Owner(began.exchange, origin.subagent), "none", "" if origin.quotes else origin.side)

    def _by_common_header(self, decoded: Decoded, began: CallBegan) -> Found:
        origin = decoded.origin
        parent = self._names.owner_called(origin.common_parent) if origin.common_parent else None
        if parent and (child := self._names.adopt(origin.common_session, parent)):
            call = self._delegations.claim(decoded, began.request, parent.session)
            spawned_by = call.signature if call and call.owner == parent else ""
            return Found(child, "subagent_id", parent=parent.subagent, spawned_by=spawned_by)
        owner = self._names.owner_called(origin.common_session)
        owner = Owner(owner.session, origin.subagent or owner.subagent)
        return self.of_named(decoded, began, owner, "subagent_id" if owner.subagent else "session_id")

    def _beside(self, decoded: Decoded, request: Request) -> Found | None:
        if (aside := self._side_calls.find(decoded.origin, request, decoded.client, decoded.at)) is None:
            return None
        activity, side, found_by = aside
        return Found(Owner(activity.session), found_by, side)

    def _continued(self, decoded: Decoded, request: Request, session: str) -> Found | None:
        found = self._by_previous_response(decoded, request) or self._by_history(decoded, request, session)
        return found if found and found.owner.session == session else None

    def _by_previous_response(self, decoded: Decoded, request: Request) -> Found | None:
        owner = self._keys.find("response", request.previous_response) if request.previous_response else None
        return Found(owner, "previous_response_id", decoded.origin.side) if owner else None

    def _by_history(self, decoded: Decoded, request: Request, within: str = "") -> Found | None:
        origin = decoded.origin
        if owner := self._keys.claim_history(request, decoded.at, within):
            return Found(Owner(owner.session, origin.subagent or owner.subagent), "history", origin.side)
        for message in request.history:
            if message.extras.compaction_id and (owner := self._keys.find(COMPACTION, message.extras.compaction_id)):
                return Found(owner, "history", origin.side)
        return None

    def _delegated(self, decoded: Decoded, began: CallBegan, within: str = "") -> Found | None:
        if (call := self._delegations.claim(decoded, began.request, within)) is None:
            return None
        child = Owner(call.owner.session, began.exchange)
        return Found(child, "delegation", parent=call.owner.subagent, spawned_by=call.signature)
