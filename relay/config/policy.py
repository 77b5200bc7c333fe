"""What the user has asked relay to stop, deny or rewrite: its keys in config.toml, and its form once merged."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from relay.config.rules import COUNT, FLAG, NAME, PATTERN, Choice, Danger, Rule, Use, harmless, judged
from relay.config.tool_rules import Selector, selectors_of
from relay.util.jsonio import Json, obj

RUN, DAEMON, SESSION, DAY = SCOPES = ("run", "daemon", "session", "day")
COST, TOKENS, CALLS = MEASURES = ("cost", "tokens", "calls")
OBSERVE = "observe"
DOLLARS = Rule(
    "a number of dollars above 0, without quotes", lambda value: type(value) in (int, float) and 0 < value < 1e9
)
REPEATS = Rule("a whole number, 2 or more, without quotes", lambda value: type(value) is int and value > 1)
LIMIT_RULES = {COST: DOLLARS, TOKENS: COUNT, CALLS: COUNT}
_LOOSENS = Danger("loosens your own policy")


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


def policy_of(table: Json, *, is_daemon: bool, adds_cache_markers: bool) -> Policy:
    """A daemon runs for weeks, so the limits for a run are not its own."""
    scopes = (DAEMON if is_daemon else RUN, SESSION, DAY)
    limits = (Limit(scope, each, obj(table.get(scope)).get(f"max_{each}", 0)) for scope in scopes for each in MEASURES)
    return Policy(
        tuple(limit for limit in limits if limit.most),
        table.get("max_repeats"),
        tuple(_tool_rules(table.get("deny", ()), is_daemon=is_daemon)),
        adds_cache_markers,
        table.get("mode") == OBSERVE,
        table.get("fail_closed", True),
    )


def _tool_rules(tables: list[Json], *, is_daemon: bool) -> Iterator[ToolRule]:
    for table in tables:
        arguments = re.compile(table["arguments"]) if "arguments" in table else None
        folder = "" if is_daemon else os.getcwd()
        yield ToolRule(table["tool"], selectors_of(table["tool"]), arguments, table.get("reason", ""), folder)


def _own_value(use: Use) -> Any:
    """What the user's and the system's files give for the same key."""
    value: Any = use.own
    for part in use.key:
        value = obj(value).get(str(part))
    return value


def _unless_lower(use: Use) -> Danger | None:
    return _LOOSENS if use.value > (_own_value(use) or use.value) else None


def _unless_enforcing(use: Use) -> Danger | None:
    return _LOOSENS if use.value == OBSERVE != _own_value(use) and use.own.get("policy") else None


def _unless_closed(use: Use) -> Danger | None:
    is_closed = use.own.get("policy") and _own_value(use) is not False
    return _LOOSENS if is_closed and not use.value else None


def unless_no_cost_limit(use: Use) -> Danger | None:
    tables = (obj(obj(use.own.get("policy")).get(scope)) for scope in SCOPES)
    return Danger("can loosen a cost limit") if any("max_cost" in table for table in tables) else None


_LIMITS = {f"max_{measure}": judged(rule, _unless_lower) for measure, rule in LIMIT_RULES.items()}
POLICY_SHAPE: Json = {
    "mode": judged(Choice(("enforce", OBSERVE)), _unless_enforcing),
    "fail_closed": judged(FLAG, _unless_closed),
    "max_repeats": judged(REPEATS, _unless_lower),
    **dict.fromkeys(SCOPES, _LIMITS),
    "deny": [{"tool": harmless(NAME), "arguments": harmless(PATTERN), "reason": harmless(NAME)}],
}
