"""Describes Hermes Agent."""

from relay.config.settings import DEFAULT_BIND
from relay.hooks.common.conventions import HOOK_FIELDS, KEPT_OF_HOOKS
from relay.spec.agent import AgentSpec, deferred
from relay.spec.rules import PATH, TABLE, Choice, Rule, harmless, risky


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
    hook_styles_question = "Record Hermes through relay's plugin (recommended: faster, with whole requests and replies)"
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

    adapter = deferred("relay.hooks.hermes.adapter:Hermes")
    plan = deferred("relay.hooks.hermes.launcher:HermesPlan")
    answers = deferred("relay.hooks.hermes.adapter:HermesAnswers")
    log_places = deferred("relay.hooks.hermes.places:HermesPlaces")
    logs = deferred("relay.hooks.hermes.state:HermesLogs")
    installed_version = deferred("relay.hooks.hermes.home:installed_version")
    set_up = deferred("relay.hooks.hermes.install:set_up")
    reset = deferred("relay.hooks.hermes.install:reset")
    plugin_change = deferred("relay.hooks.hermes.install:plugin_change")
    lasting_forwarder = deferred("relay.hooks.hermes.checks:lasting_forwarder")
    checks = deferred("relay.hooks.hermes.checks:checks")


SPEC = HermesAgent()
