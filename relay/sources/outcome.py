"""What an import has done."""

from collections import Counter

from relay.util.structs import Struct, asdict, field


class ImportOutcome(Struct):
    new: Counter[str] = field(default_factory=Counter)  # sessions, by their agent's name
    changed: list[str] = []  # the new sessions, and those that grew
    unchanged: int = 0
    removed: list[str] = []  # by the user, so they were left out
    bundles: dict[str, str] = {}  # the file that each bundled session is in
    in_use: list[str] = []
    waiting: dict[str, int] = {}  # when each unfinished or postponed session is due again, even with no news
    conflicting: list[str] = []  # the store has another recording of each
    model_calls: int = 0
    faults: list[str] = []

    @property
    def grown(self) -> int:
        return len(self.changed) - self.new.total()

    def add(self, other: "ImportOutcome") -> None:
        for name, value in asdict(other).items():
            own = getattr(self, name)
            setattr(self, name, own | value if type(own) is dict else own + value)

    def note(self, session: str, agent: str, *, was_stored: bool, has_grown: bool) -> None:
        if has_grown:
            self.changed.append(session)
        if has_grown and not was_stored:
            self.new[agent] += 1
        elif was_stored and not has_grown:
            self.unchanged += 1
