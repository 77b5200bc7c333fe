"""Finds the owner that a capture's own ids name."""

from collections.abc import Callable

from relay.model.observations import Origin, SubagentSeen
from relay.tracker.attribution.session_keys import Owner, SessionKeys


class Names:
    """Owns the keys that stand for ids: of sessions, of subagents, and those that any caller may give."""

    def __init__(self, keys: SessionKeys, exists: Callable[[str], bool]) -> None:
        self._keys = keys
        self._exists = exists

    def owner_of(self, origin: Origin) -> tuple[Owner | None, str]:
        owner, found_by = None, ""
        if origin.session:
            owner, found_by = self._resolve(origin), "session_id"
        if not (origin.agent and owner):  # an agent's own ids are complete
            for name, value in origin.identifiers.items():
                lead = self._keys.find(name, value)
                if lead and (owner is None or (lead.session == owner.session and lead.subagent and not owner.subagent)):
                    owner, found_by = lead, name
        if owner and origin.subagent:
            alias = self._keys.find("subagent", owner.session, origin.subagent)
            return alias or Owner(owner.session, origin.subagent), "subagent_id"
        if owner is None and origin.subagent and (lead := self._keys.find("session", origin.subagent)):
            return lead, "subagent_id"
        return owner, found_by

    def keep_replay_apart(self, origin: Origin) -> None:
        """A program may give the session id that it gave in the recording."""
        for field in ("session", "former_session", "common_session", "common_parent"):
            setattr(origin, field, self._in_a_replay(getattr(origin, field)))
        if conversation := origin.identifiers.get("conversation_id"):
            origin.identifiers["conversation_id"] = self._in_a_replay(conversation)

    def _in_a_replay(self, session: str) -> str:
        if not session or self._keys.find("replayed", session):
            return session
        if self._exists(session) or self._keys.find("session", session):
            return f"{session}-replay-{self._keys.replay}"
        self._keys.note(Owner(session), "replayed", session)
        return session

    def owner_called(self, session: str) -> Owner:
        """What goes by a session's id may be a subagent."""
        return self._keys.find("session", session) or Owner(session)

    def adopt(self, session: str, parent: Owner) -> Owner | None:
        """Makes a new session the parent's subagent. One that has begun stays whole."""
        if session == parent.session or self._keys.find("session", session) or self._exists(session):
            return None
        child = Owner(parent.session, session)
        self._keys.note(child, "session", session)
        return child

    def _resolve(self, origin: Origin) -> Owner:
        if alias := self._keys.find("session", origin.session):
            return alias
        if former := origin.former_session:
            owner = self.owner_called(former)
            if self._exists(owner.session) and not self._exists(origin.session):
                self._keys.note(owner, "session", origin.session)
                return owner
        return Owner(origin.session)

    def note_identifiers(self, owner: Owner, identifiers: dict[str, str]) -> None:
        for name, value in identifiers.items():
            # Subagents may share their parent's conversation id, which goes on meaning the parent.
            known = self._keys.find(name, value) if name == "conversation_id" else None
            if known is None or known.session != owner.session:
                self._keys.note(owner, name, value)

    def note_reply_to(self, subagent: Owner) -> None:
        self._keys.note(subagent, "replied to", subagent.session, subagent.subagent)

    def starting_task(self, owner: Owner, name: str, exchange: str) -> Owner:
        """Return the subagent that now starts on the task called `name`. If `owner` has begun it, that is another."""
        if not self._keys.find("replied to", owner.session, owner.subagent):
            return owner
        another = Owner(owner.session, f"{name}-{exchange[-8:]}")
        self._keys.note(another, "subagent", owner.session, name)
        return another

    def note_subagent(self, session: str, seen: SubagentSeen) -> Owner:
        child = Owner(session, seen.id)
        if self._keys.replay:
            self._keys.note(Owner(session), "replayed", seen.id)
        # Its own hooks will name it as if it were a session. If they came first it is one, and stays whole.
        if seen.spawned_by_sender and not self._exists(seen.id):
            self._keys.note(child, "session", seen.id)
        for alias in seen.aliases:
            self._keys.note(child, "subagent", session, alias)
        return child
