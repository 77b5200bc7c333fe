"""Defines the [policy] table of config.toml, and reads a `Policy` from it."""

import os
import re
from collections.abc import Iterator
from typing import Any

from relay.spec.policy import (
    CALLS,
    COST,
    DAEMON,
    DAY,
    MEASURES,
    RUN,
    SCOPES,
    SESSION,
    TOKENS,
    Limit,
    Policy,
    ToolRule,
    selectors_of,
)
from relay.spec.rules import COUNT, FLAG, NAME, PATTERN, Choice, Danger, Rule, Use, harmless, judged
from relay.util.jsonio import Json, obj

OBSERVE = "observe"
DOLLARS = Rule(
    "a number of dollars above 0, without quotes", lambda value: type(value) in (int, float) and 0 < value < 1e9
)
REPEATS = Rule("a whole number, 2 or more, without quotes", lambda value: type(value) is int and value > 1)
LIMIT_RULES = {COST: DOLLARS, TOKENS: COUNT, CALLS: COUNT}
_LOOSENS = Danger("loosens your own policy")


def policy_of(table: Json, *, is_daemon: bool, adds_cache_markers: bool) -> Policy:
    """Return the table's policy. A daemon runs for weeks, so it takes its own limits in place of a run's."""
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
    """Return what the user's and the system's files give for the same key."""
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
