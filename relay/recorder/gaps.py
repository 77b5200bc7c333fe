"""Turns losses into captures of their own, so that each session says what it lacks."""

from collections import Counter
from collections.abc import Callable

from relay.model.captures import Attribution, Capture, GapCapture, RequestCapture
from relay.util.lru import Lru

_REMEMBERED = 4096
_UNSURE = "; it named no session, and this was its sender's latest"


class Gaps:
    """Owns the losses that are yet to be stored, and what is needed to tell whose they are."""

    def __init__(self, run: str, captures_in: Callable[[str], int]) -> None:
        self._captures_in = captures_in
        self._nobodys = f"lost-{run}"
        self._lost = Counter[tuple[Attribution, str, str]]()
        self._latest_of_client: Lru[bytes, Attribution] = Lru(256)
        self._stored: Lru[str, int] = Lru(_REMEMBERED)
        self._in_old_store: Lru[str, int] = Lru(_REMEMBERED)

    def add(self, attribution: Attribution, what: str, cause: str, number: int = 1) -> None:
        self._lost[Attribution(attribution.session or self._nobodys, attribution.agent), what, cause] += number

    def add_for_client(self, client: bytes, what: str, cause: str, number: int) -> None:
        if latest := self._latest_of_client.get(client):
            self.add(latest, what, cause + _UNSURE, number)
        else:
            self.add(Attribution(), what, cause, number)

    def note_replaced_store(self) -> None:
        """Give each session a gap when it is next heard from. The others stay as deleted as the user left them."""
        for session, number in self._stored.items():
            self._in_old_store.put(session, number + (self._in_old_store.get(session) or 0))
        self._stored.clear()

    def note_attributed(self, capture: Capture) -> None:
        if isinstance(capture, RequestCapture):
            self._latest_of_client.put(capture.client, capture.attribution)

    def note_storing(self, capture: Capture) -> None:
        session = capture.attribution.session
        self._stored.put(session, (self._stored.get(session) or 0) + 1)
        earlier = self._in_old_store.pop(session)
        if earlier and (lost := earlier - self._captures_in(session)) > 0:  # a backup may have them
            self.add(capture.attribution, "earlier capture", "the store was deleted or replaced in mid-run", lost)

    def take(self, at: int) -> list[GapCapture]:
        gaps = [
            GapCapture(at=at, attribution=attribution, number=number, what=what, cause=cause)
            for (attribution, what, cause), number in self._lost.items()
        ]
        self._lost.clear()
        return gaps
