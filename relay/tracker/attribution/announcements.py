"""Matches the calls that hooks announce with the requests that reach the gateway."""

from relay.model.messages import MASK, Reply, Request, history_key
from relay.model.observations import CallAnnounced, CallReported
from relay.tracker.attribution.session_keys import Owner
from relay.util.lru import Lru
from relay.util.structs import Struct

_TRAILING_WINDOW = 60_000_000


class Announcement(Struct, eq=False):
    owner: Owner
    call: CallAnnounced
    identifiers: dict[str, str]
    history: bytes  # its key, without the system prompt, which hooks omit or cut
    taken: bool = False


class Announcements:
    """Owns the announced calls that no hook has reported on yet, and the wire's latest outcomes."""

    def __init__(self) -> None:
        self._open: Lru[tuple[Owner, str], Announcement] = Lru(1024)
        self._outcomes: Lru[tuple[object, ...], tuple[int, str]] = Lru(1024)

    def announce(self, owner: Owner, turn: str, call: CallAnnounced, identifiers: dict[str, str]) -> None:
        self._open.put((owner, turn), Announcement(owner, call, identifiers, history_key(call.request.history)))

    def withdraw(self, owner: Owner, turn: str) -> Announcement | None:
        return self._open.pop((owner, turn))

    def candidates(
        self, request: Request, identifiers: dict[str, str], known: Owner | None
    ) -> tuple[list[Announcement], str]:
        """Return the announcements that the request fits equally well, oldest first, and on what evidence."""
        waiting = [each for each in self._open.newest_first() if not each.taken][::-1]
        if known:
            waiting = [each for each in waiting if each.owner.session == known.session]
            waiting = [each for each in waiting if known.subagent in ("", each.owner.subagent)]
        if not waiting:
            return [], ""
        for name in identifiers.keys() - {"conversation_id"}:
            value = identifiers[name]
            if same := [each for each in waiting if value in (each.identifiers.get(name), each.call.key)]:
                return same[:1], name
        history = history_key(request.history)
        if request.history and (same := [each for each in waiting if each.history == history]):
            same = [each for each in same if each.call.routed] or same
            return [each for each in same if each.call.request.model == request.model] or same, "content"
        similar = [each for each in waiting if _could_be(each, request, known)]
        return [each for each in similar if each.owner == known] or similar, "order"

    def note_outcome(self, reply: Reply, at: int, session: str) -> None:
        self._outcomes.put(_outcome(reply), (at, session))

    def repeats_wire(self, report: CallReported, at: int, session: str) -> bool:
        """Tell whether the gateway has just recorded this outcome, though its announcing hook was late or lost."""
        seen = self._outcomes.get(_outcome(report.reply))
        return seen is not None and at - seen[0] < _TRAILING_WINDOW and (report.routed or seen[1] == session)


def _outcome(reply: Reply) -> tuple[object, ...]:
    return ("failed", reply.status if (reply.status or 0) >= 400 else None) if reply.error else (reply.fingerprint,)


def _could_be(announcement: Announcement, request: Request, known: Owner | None) -> bool:
    """Tell whether a request may be the announced one, where the hook's copy of the history cannot be compared."""
    call, hooked = announcement.call, announcement.call.request
    if not (call.routed or known) or call.offers_tools not in (None, bool(request.tools)):
        return False
    if hooked.model and hooked.model != request.model:
        return False
    if not (hooked.history and call.whole_history):
        return True
    # A credential is only masked from the first request that carries it, which comes after its hook.
    pairs = zip(hooked.history, request.history, strict=False)
    return len(hooked.history) == len(request.history) and all(a.key == b.key or MASK in b.text for a, b in pairs)


def agreement(reported: Reply | None, seen: Reply | None) -> int:
    """Score how well a reply on the wire fits what a hook reported. None on either side means that there is none."""
    if reported is None:  # no hook reports a call that was cut short
        return 2 if seen is None or seen.error or seen.is_capped else 0
    if seen is None:
        return 1
    if reported.error and seen.error:
        return 3 if reported.status == seen.status else 2
    if reported.error or seen.error:
        return 0
    points = 2 if reported.fingerprint == seen.fingerprint else 0
    return points + 1 if reported.usage.completion == seen.usage.completion else points
