"""Remembers what leads back to a session, in this process and in later ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from relay.lru import Lru
from relay.messages import Message, Reply, after_last_reply, digest, fingerprint, mark_of, merged


class Owner(NamedTuple):
    session: str
    subagent: str = ""


@dataclass(slots=True)
class _Leads:
    latest: Owner
    unclaimed: list[Owner] = field(default_factory=list)


class Clues:
    def __init__(
        self, load: Callable[[bytes], tuple[str, str] | None], save: Callable[[bytes, str, str], None]
    ) -> None:
        self._load = load
        self._save = save
        self._recent: Lru[bytes, _Leads] = Lru(4096)

    def find(self, *clue: str) -> Owner | None:
        leads = self._leads(digest(*clue))
        return leads.latest if leads else None

    def note(self, owner: Owner, *clue: str) -> None:
        key = digest(*clue)
        if (leads := self._recent.get(key)) is None or leads.latest != owner:
            self._recent.put(key, _Leads(owner))
            self._save(key, *owner)

    def note_history(self, owner: Owner, history: Sequence[Message], reply: Reply) -> None:
        """A later request that carries this history and reply continues this conversation."""
        for key in [fingerprint(history)] if reply.error else _continuations(history, reply.mark):
            leads = self._recent.get(key) or self._recent.put(key, _Leads(owner))
            leads.latest = owner
            leads.unclaimed = [*leads.unclaimed[-255:], owner]
            self._save(key, *owner)

    def claim_history(self, history: Sequence[Message]) -> Owner | None:
        """Conversations that are identical so far each get one continuation, so they never merge."""
        if not history:
            return None
        start = end = after_last_reply(history)
        while start and history[start - 1].role == "assistant":
            start -= 1
        keys = [fingerprint(history)]  # a retry
        if end:
            keys += _continuations(history[:start], mark_of(merged("assistant", history[start:end])))
            keys.append(fingerprint(history[:start]))  # the reply was cut short, and the agent went on
        for key in keys:
            if (leads := self._leads(key)) and (leads.unclaimed or (end and key != keys[0])):
                return leads.unclaimed.pop(0) if leads.unclaimed else leads.latest
        return None

    def _leads(self, key: bytes) -> _Leads | None:
        if leads := self._recent.get(key):
            return leads
        stored = self._load(key)
        return self._recent.put(key, _Leads(Owner(*stored))) if stored else None


def _continuations(history: Sequence[Message], mark: bytes) -> list[bytes]:
    """Surest first. The weaker two survive a window that slides, and history that was edited or compacted."""
    views = (history, history[-1:], history[:1])
    return [digest(rank, fingerprint(view).hex(), mark.hex()) for rank, view in enumerate(views)]
