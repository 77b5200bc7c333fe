"""Defines the spec of an agent: all that the command line, config, gateway, wizard and doctor know of it."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from relay.spec.kept import Kept
from relay.spec.rules import Rule, Shape
from relay.util.errors import RelayError
from relay.util.jsonio import Json

if TYPE_CHECKING:
    from relay.spec.adapter import Adapter, Answers
    from relay.spec.launch import Invocation, Plan
    from relay.spec.logs import Logs
    from relay.spec.places import LogPlaces


PROGRAM = "program"  # the name under which anything else is recorded


class Check(NamedTuple):
    name: str
    status: Literal["ok", "warn", "fail"]  # "warn": recording works, but something deserves a look
    detail: str
    mend: str = ""


class Checkup(NamedTuple):
    settings: Mapping[str, Any]  # the agent's own
    launch_notices: Callable[[], list[str]]  # what a launch would warn of
    is_gateway: Callable[[str], bool]  # whether a relay answers at this URL


class Change(NamedTuple):
    """A lasting edit to one of an agent's own files. Nothing is done until `apply`."""

    path: Path
    before: str
    text: str
    steps: Sequence[str]  # descriptions of what else it does
    apply: Callable[[], None]


class SetUp(NamedTuple):
    settings: Mapping[str, str]  # for the agent's table in config.toml
    changes: Sequence[Change] = ()


def deferred(target: str) -> Any:
    """Return a spec's method that calls `module:name`. Every command loads the specs, so a call does the import."""
    module, name = target.split(":")

    def method(_spec: object, *arguments: Any, **options: Any) -> Any:
        return getattr(importlib.import_module(module), name)(*arguments, **options)

    return method


class AgentSpec(ABC):
    name: str  # as recorded
    command: str  # as typed
    title: str
    install: str  # the command that installs it
    example: str  # of its arguments, for help texts
    subcommands: tuple[str, ...] = ()  # those that are also names of system programs
    settings: Mapping[str, Shape] = {}  # its config keys, besides `command`
    hook_styles: tuple[str, ...] = ()  # the values of --hooks. The wizard recommends the last over the first.
    hook_styles_help = ""
    hook_styles_question = ""  # with which it does so
    set_up_help = ""  # what `set_up` changes beyond relay's own config
    hook_fields: Mapping[str, Rule] = {}  # the gateway refuses a hook in which one of these is of another type
    sample_hook: Mapping[str, str] = {}  # one that opens a session
    has_plugin = False
    can_skip_tools = False  # and take their results from a recording
    replay_route = ""  # if the usual one would let calls escape
    has_growing_logs = False  # which its hooks name
    kept = Kept()

    @abstractmethod
    def adapter(self) -> "Adapter": ...

    @abstractmethod
    def plan(self, invocation: "Invocation") -> "Plan": ...

    def answers(self) -> "Answers":
        from relay.spec.adapter import Answers

        return Answers()

    def logs(self) -> "Logs | None":
        """Return the reader of the agent's own logs, for `relay import` and for runs whose traffic is not seen."""
        return None

    def log_places(self) -> "LogPlaces | None":
        """Return where those logs are. Without this, they are imported but not followed."""
        return None

    def table_in(self, tables: Mapping[str, Json]) -> Json:
        """Return the agent's table under [agents], which may go by either of its names."""
        return tables.get(self.command, tables.get(self.name, {}))

    def falls_back_from_websockets(self, headers: Mapping[str, str]) -> bool:
        """Tell whether this agent asks for this WebSocket, and will use HTTP at once if it gets a 426."""
        return False

    def installed_version(self, executable: str) -> str:
        """Return the agent's version, or "" if it cannot be told without running the agent."""
        return ""

    def set_up(self, relay: list[str]) -> SetUp:
        """Return what `relay config` writes. `relay` is how a hook runs relay."""
        return SetUp({})

    def reset(self, tables: Sequence[tuple[Path, Json]]) -> Sequence[Change]:
        """Undo `set_up`, given the agent's trusted config tables and the folder that each one's paths start at."""
        return ()

    def plugin_change(self, profile: str | None, *, is_wanted: bool) -> Change:
        raise RelayError(f"relay has no plugin for {self.title}.")

    def lasting_forwarder(self) -> list[str] | None:
        """Return the command that the agent's own config runs for hooks, if it has one."""
        return None

    def checks(self, checkup: Checkup) -> Iterator[Check]:
        name, notices = f"{self.command} hooks", checkup.launch_notices()
        for notice in notices:
            yield Check(name, "warn", notice, f"change that in {self.title}'s settings, for a whole record")
        if not notices:
            yield Check(name, "ok", f"relay {self.command} adds hooks and routing for each run")
