"""What the enforcer has done in one run."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from relay.model.decisions import Decision

_MOST_REFUSALS = 100  # by then something makes the agent go on, whatever it is told


@dataclass
class Outcome:
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # by each decision's name and rule
    first: dict[tuple[str, str], Decision] = field(default_factory=dict)  # of each of those
    refusals: int = 0
    has_stopped_work: bool = False  # and not only a side call, such as one for a title
    on_first: Callable[[Decision], None] = lambda _: None
    end_agent: Callable[[], None] = lambda: None  # for when no answer will stop it

    def note(self, decisions: Iterable[Decision]) -> None:
        for decision in decisions:
            self.counts[key := (decision.name, decision.rule)] += 1
            if key not in self.first:
                self.first[key] = decision
                self.on_first(decision)
            self.refusals += decision.stops
            if decision.stops and self.refusals == _MOST_REFUSALS:
                self.end_agent()
