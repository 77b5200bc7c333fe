"""What the wrapper asks of an agent's launcher, and what it gets back."""

import contextlib
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from relay.config.settings import AgentSettings, Upstream


@dataclass(frozen=True)
class Invocation:
    command: list[str]
    arguments: list[str]
    environment: Mapping[str, str]
    gateway_url: str
    relay: list[str]  # how a hook runs relay, by absolute path
    settings: AgentSettings = field(default_factory=AgentSettings)
    upstream: Upstream = field(default_factory=Upstream)
    flagged: frozenset[str] = frozenset()  # the upstream's fields that were given on the command line
    hooks_only: bool = False
    hook_style: str | None = None
    relay_ports: frozenset[int] = frozenset()  # of other gateways that record to our store

    def forwarder(self, agent: str, *options: str) -> str:
        return shlex.join([*self.relay, "hook-forward", agent, *options])

    def chained(self, name: str, own: str | None) -> str | None:
        """The agent's own upstream beats relay's config, since the agent's key is meant for it."""
        configured: str | None = getattr(self.upstream, name)
        return configured if name in self.flagged else own or configured


@dataclass
class Plan:
    """Making one changes nothing. Whatever must be written happens in `prepared`, and is undone on leaving it."""

    argv: list[str]
    upstream: Upstream
    environment: dict[str, str] = field(default_factory=dict)
    only_provider: str = ""
    hooks: str = ""  # for people to read
    notices: list[str] = field(default_factory=list)
    if_silent: str = ""  # the likely cause, should nothing be captured
    credentials: list[str] = field(default_factory=list)
    version: str = ""
    prepared: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


def option_values(arguments: Sequence[str], *names: str) -> Iterator[tuple[slice, str]]:
    """Each use of an option before any `--`: the arguments that it takes up, and its value."""
    index = 0
    while index < len(arguments) and arguments[index] != "--":
        argument = arguments[index]
        name, equals, value = argument.partition("=")
        if argument in names and index + 1 < len(arguments):
            yield slice(index, index + 2), arguments[index + 1]
            index += 1
        elif name in names and equals:
            yield slice(index, index + 1), value
        elif argument[:2] in names and len(argument) > 2:
            yield slice(index, index + 1), argument[2:]
        index += 1


def last_value(arguments: Sequence[str], *names: str) -> str | None:
    return next(reversed([value for _, value in option_values(arguments, *names)]), None)
