"""Describes Hermes Agent."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from relay.config.settings import DEFAULT_BIND
from relay.hooks.common.conventions import HOOK_FIELDS, KEPT_OF_HOOKS
from relay.spec.agent import AgentSpec, BetterHooks, Change, Check, Checkup, SetUp
from relay.spec.rules import PATH, TABLE, Choice, Rule, harmless, risky
from relay.util.jsonio import Json

if TYPE_CHECKING:
    from relay.spec.adapter import Adapter, Answers
    from relay.spec.launch import Invocation, Plan
    from relay.spec.logs import Logs


class HermesAgent(AgentSpec):
    name = command = "hermes"
    title = "Hermes Agent"
    install = "curl -fsSL https://hermes-agent.nousresearch.com/install.sh | bash"
    example = "chat"
    subcommands = ("chat", "login", "mcp")
    hook_styles = ("shell", "plugin")
    settings = {"hooks_path": risky(PATH, "edits a file"), "hooks": harmless(Choice(hook_styles))}
    hook_styles_help = (
        "For Hermes. [default: plugin under --tui, a policy or a replay; else as configured; else plugin, or shell "
        "where relay finds no middleware in Hermes]"
    )
    better_hooks = BetterHooks(
        "plugin", "Record Hermes through relay's plugin (recommended: faster, with whole requests and replies)"
    )
    set_up_help = (
        "For Hermes this offers to add relay's hooks to its config permanently, so that plain hermes reports to a "
        f"gateway on {DEFAULT_BIND}."
    )
    hook_fields = HOOK_FIELDS | {"extra": Rule("an object", TABLE.accepts)}
    sample_hook = {"hook_event_name": "on_session_start", "session_id": "doctor"}
    has_plugin = True
    can_skip_tools = True
    replay_route = "proxy"  # its base URL is its own, and its side calls pass no middleware
    kept = KEPT_OF_HOOKS

    def adapter(self) -> "Adapter":
        from relay.hooks.hermes.adapter import Hermes

        return Hermes()

    def plan(self, invocation: "Invocation") -> "Plan":
        from relay.hooks.hermes.launcher import plan

        return plan(invocation)

    def answers(self) -> "Answers":
        from relay.hooks.hermes.adapter import HermesAnswers

        return HermesAnswers()

    def logs(self) -> "Logs":
        from relay.hooks.hermes.state import HermesLogs

        return HermesLogs()

    def installed_version(self, executable: str) -> str:
        from relay.hooks.hermes.home import Installation

        return Installation(executable).version()

    def set_up(self, relay: list[str]) -> SetUp:
        from relay.hooks.hermes.install import set_up

        return set_up(relay)

    def reset(self, tables: Sequence[tuple[Path, Json]]) -> Sequence[Change]:
        from relay.hooks.hermes.install import reset

        return reset(tables)

    def plugin_change(self, profile: str | None, *, is_wanted: bool) -> Change:
        from relay.hooks.hermes.install import plugin_change

        return plugin_change(profile, is_wanted=is_wanted)

    def lasting_forwarder(self) -> list[str] | None:
        from relay.hooks.hermes.checks import lasting_forwarder

        return lasting_forwarder()

    def checks(self, checkup: Checkup) -> Iterator[Check]:
        from relay.hooks.hermes.checks import checks

        return checks(checkup)


SPEC = HermesAgent()
