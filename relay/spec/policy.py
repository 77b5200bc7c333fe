"""The policy in force: what the user has asked relay to stop, deny or rewrite."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from relay.spec.tool_rules import Selector

RUN, DAEMON, SESSION, DAY = SCOPES = ("run", "daemon", "session", "day")
COST, TOKENS, CALLS = MEASURES = ("cost", "tokens", "calls")


class Limit(NamedTuple):
    scope: str
    measure: str
    most: float

    @property
    def key(self) -> str:
        return f"policy.{self.scope}.max_{self.measure}"

    def spelled(self, amount: float) -> str:
        if self.measure != COST:
            return f"{amount:,.0f}"
        return f"${amount:,.2f}" if round(amount, 2) == round(amount, 4) or amount >= 1 else f"${amount:.4f}"


class ToolRule(NamedTuple):
    tool: str  # as it was written
    selectors: tuple[Selector, ...]
    arguments: re.Pattern[str] | None
    reason: str
    folder: str  # of the launch, from which a relative path may start. A daemon has none.


@dataclass(frozen=True)
class Policy:
    limits: tuple[Limit, ...] = ()
    max_repeats: int | None = None
    tool_rules: tuple[ToolRule, ...] = ()
    adds_cache_markers: bool = False
    only_observes: bool = False
    fails_closed: bool = True

    def __bool__(self) -> bool:
        return self.may_stop or bool(self.tool_rules) or self.adds_cache_markers

    @property
    def may_stop(self) -> bool:
        return bool(self.limits or self.max_repeats)

    @property
    def manner(self) -> str:
        """How a hook that gets no reply is to fail: "open" or "closed". Empty if no reply matters."""
        if self.only_observes or not (self.may_stop or self.tool_rules):
            return ""
        return "closed" if self.fails_closed else "open"

    @property
    def guards_tools(self) -> bool:
        """Whether a tool may run only once relay has allowed it."""
        return bool(self.tool_rules) and self.manner == "closed"

    def has_limit_on(self, *measures: str) -> bool:
        return any(limit.measure in measures for limit in self.limits)


NO_POLICY = Policy()
