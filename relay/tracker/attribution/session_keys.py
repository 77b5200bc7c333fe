"""Remembers what leads back to a session, in this process and in later ones."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from relay.model import messages
from relay.model.messages import Message, Reply, Request, digest, history_key, merged
from relay.model.observations import Origin, SubagentSeen
from relay.util.lru import Lru
from relay.util.structs import Struct

_RETRY_WINDOW = 600_000_000
_REPLIES_TRIED = 4  # from the end of a history, since a client may write some itself
_WHOLE_VIEWS = 2


class Owner(NamedTuple):
    session: str
    subagent: str = ""


class Match(NamedTuple):
    """Whose a request is, and how that was found. The fields are as in `Attribution`."""

    owner: Owner
    by: str
    side: str = ""
    parent: str | None = None
    spawned_by: str = ""


class _Leads(Struct):
    latest: Owner
    at: int = 0
    unclaimed: list[Owner] = []

    def claim(self, within: str) -> Owner | None:
        for index, owner in enumerate(self.unclaimed):
            if within in ("", owner.session):
                return self.unclaimed.pop(index)
        return None


class SessionKeys:
    """Owns the keys that were used lately, in front of those in the store."""

    def __init__(
        self, load: Callable[[bytes], tuple[str, str] | None], save: Callable[[bytes, str, str], None], replay: str = ""
    ) -> None:
        """A `replay` repeats its source's histories and ids, so it has keys of its own."""
        self.replay = replay
        self._load = load
        self._save = save
        self._recent: Lru[bytes, _Leads] = Lru(4096)

    def find(self, *parts: str) -> Owner | None:
        leads = self._leads(digest(*parts), parts[0])
        return leads.latest if leads else None

    def note(self, owner: Owner, *parts: str) -> None:
        key = digest(*parts)
        if (leads := self._recent.get(key)) is None or leads.latest != owner:
            self._recent.put(key, _Leads(owner))
            self._save(self._stored(key, parts[0]), *owner)

    def note_history(self, owner: Owner, request: Request, reply: Reply, at: int) -> None:
        """Note that a later request which carries this history and reply continues this conversation."""
        history, said = request.history, reply.message
        if history and history[-1].role == "assistant":  # a prefill, which comes back as the start of the reply
            history, said = history[:-1], merged("assistant", [history[-1], said])
        failed = [history_key((*request.system, *request.history))]
        for key in failed if reply.error else _continuations(request, history, said):
            leads = self._recent.get(key) or self._recent.put(key, _Leads(owner))
            leads.latest, leads.at = owner, at
            leads.unclaimed = [*leads.unclaimed[-255:], owner]
            self._save(self._stored(key), *owner)

    def claim_history(self, request: Request, at: int, within: str = "") -> Owner | None:
        """Find the conversation that a request continues, of those `within` a session if one is given.

        Identical conversations each get one continuation, so they never merge.
        """
        history = request.history
        failed = self._recent.get(history_key((*request.system, *history)))
        if history and failed and at - failed.at < _RETRY_WINDOW and (owner := failed.claim(within)):
            return owner
        may_be_prefilled = bool(history) and history[-1].role == "assistant"
        for view in (history, history[:-1]) if may_be_prefilled else (history,):
            for key in _predecessors(request, view):
                if (leads := self._leads(key)) is None:
                    continue
                owner = leads.claim(within) or leads.latest
                if within in ("", owner.session):
                    return owner
        return None

    def _stored(self, key: bytes, kind: str = "") -> bytes:
        """Return a key as it is stored. A replay has its own, but not for an agent's ids, which are new in each run."""
        return digest(self.replay, key.hex()) if self.replay and kind not in ("session", "subagent") else key

    def _leads(self, key: bytes, kind: str = "") -> _Leads | None:
        if leads := self._recent.get(key):
            return leads
        stored = self._load(self._stored(key, kind))
        return self._recent.put(key, _Leads(Owner(*stored))) if stored else None


def _predecessors(request: Request, history: Sequence[Message]) -> Iterator[bytes]:
    """Yield the keys that the call before this one would have left, surest first."""
    for tried in range(_REPLIES_TRIED):
        start = end = messages.after_last_reply(history)
        while start and history[start - 1].role == "assistant":
            start -= 1
        if not end:
            return
        said = merged("assistant", history[start:end])
        yield from _continuations(request, history[:start], said, only_whole=tried > 0)
        if not tried:
            yield history_key((*request.system, *history[:start]))  # it failed, and the agent went on with what it had
        for length in range(1, min(end - start, _REPLIES_TRIED)):
            # The client's own words may follow the reply's, or come first, as another model's thoughts do.
            for part in (history[start : start + length], history[end - length : end]):
                yield from _continuations(request, history[:start], merged("assistant", part), only_whole=True)
        history = history[:start]


def _continuations(
    request: Request, history: Sequence[Message], said: Message, *, only_whole: bool = False
) -> list[bytes]:
    """Return the keys of a call, surest first. The weaker survive a new system prompt, a sliding window and edits."""
    views = [history_key(view).hex() for view in ((*request.system, *history), history, history[-1:], history[:1])]
    by_ids = [digest(rank, view, messages.fingerprint_of(said).hex()) for rank, view in enumerate(views)]
    signature = messages.signature_of(said)
    renamed = [digest("renamed", view, signature.hex()) for view in views[:_WHOLE_VIEWS]] if signature else []
    # Tools with no ids all look alike, so they tell nothing beside a mere part of the history.
    lacks_ids = signature and not any(tool.id for tool in said.tool_requests)
    if lacks_ids:
        return renamed + by_ids[:_WHOLE_VIEWS]
    return by_ids[:_WHOLE_VIEWS] + renamed + ([] if only_whole else by_ids[_WHOLE_VIEWS:])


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
        """Rename a replay's sessions, since a program may give the session id that it gave in the recording."""
        for name in ("session", "former_session", "common_session", "common_parent"):
            setattr(origin, name, self._in_a_replay(getattr(origin, name)))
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
        """Return the owner that goes by a session's id, which may be a subagent."""
        return self._keys.find("session", session) or Owner(session)

    def adopt(self, session: str, parent: Owner) -> Owner | None:
        """Make a new session the parent's subagent. One that has begun stays whole."""
        if session == parent.session or self._keys.find("session", session) or self._exists(session):
            return None
        child = Owner(parent.session, session)
        self._keys.note(child, "session", session)
        return child

    def _resolve(self, origin: Origin) -> Owner:
        if alias := self._keys.find("session", origin.session):
            return alias
        if origin.former_session and not self._exists(origin.session):
            owner = self.owner_called(origin.former_session)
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
