"""Defines what a config key accepts, and what it risks if a cloned repository sets it.

A shape is a `Rule`, a `Choice` or `Unsupported`; a dict of shapes for a table, where "*" is any key; or a list that
holds the shape of its items.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from relay.net.addresses import host_and_port, pattern_of
from relay.util.jsonio import Json

Shape = Any


class Use(NamedTuple):
    """One setting in a project's file."""

    value: Any
    table: Json  # that it stands in
    project: Path
    key: tuple[str | int, ...]
    own: Json  # the settings from everywhere but the project


class Danger(NamedTuple):
    reason: str
    target: str = ""  # where a path really leads


Judge = Callable[[Use], Danger | None]


def _undeclared(use: Use) -> Danger:
    return Danger("is not known to be harmless")


class Rule(NamedTuple):
    wanted: str
    accepts: Callable[[Any], object]
    judge: Judge = _undeclared
    is_trimmed: bool = False
    is_path: bool = False


class Choice(NamedTuple):
    values: tuple[str, ...]
    unsupported: tuple[str, ...] = ()
    judge: Judge = _undeclared


class Unsupported(NamedTuple):
    """A setting that NeMo Relay has and relay does not."""

    advice: str = ""


R = TypeVar("R", Rule, Choice)


def judged(rule: R, judge: Judge) -> R:
    return rule._replace(judge=judge)


def harmless(rule: R) -> R:
    return judged(rule, lambda _: None)


def risky(rule: R, reason: str, unless: Callable[[Any], object] = lambda _: False) -> R:
    return judged(rule, lambda use: None if unless(use.value) else Danger(reason))


def _is_pattern(value: Any) -> bool:
    try:
        return isinstance(value, str) and bool(re.compile(value))
    except re.error:
        return False


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip()) and "\0" not in value


def _is_url(value: Any) -> bool:
    return isinstance(value, str) and host_and_port(value.strip()) is not None


TEXT = Rule("a string, in quotes", lambda value: isinstance(value, str))
NAME = Rule("a string that is not empty", _is_name, is_trimmed=True)
PATH = NAME._replace(is_path=True)
FLAG = Rule("true or false, without quotes", lambda value: isinstance(value, bool))
COUNT = Rule("a whole number above 0, without quotes", lambda value: type(value) is int and value > 0)
RATE = Rule("a number of dollars, 0 or more", lambda value: type(value) in (int, float) and 0 <= value < 1e9)
URL = Rule("a URL that starts with http:// or https://", _is_url, is_trimmed=True)
TABLE = Rule("a table", lambda value: isinstance(value, dict))
SCALAR = Rule("a string or a number", lambda value: isinstance(value, str | int | float))
PATTERN = Rule("a valid regular expression", _is_pattern)
HOST = Rule(
    "a host, such as llm.example.com, *.example.com or localhost:8443",
    lambda value: isinstance(value, str) and pattern_of(value),
    is_trimmed=True,
)
