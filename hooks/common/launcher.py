"""Holds what the agents' launchers share: the base of their plans, the hook that guards tools, and proxy settings."""

from collections.abc import Mapping, Sequence

from relay.net.outbound import PROXY_VARIABLES
from relay.spec.launch import Invocation, Plan

# Agents run the tool when its hook times out, so this is longer than `hook-forward --deny-on-failure` waits.
GUARD_SECONDS = 60


class AgentPlan(Plan):
    """A plan that starts as the user's own command. A subclass's constructor adds the agent's hooks and routing."""

    def __init__(self, invocation: Invocation, only_provider: str = "") -> None:
        super().__init__([*invocation.command, *invocation.arguments], invocation.upstream, only_provider=only_provider)
        self.invocation = invocation

    @property
    def can_deny_tools(self) -> bool:
        return not self.hook_obstacle


def guard_command(forwarder: str) -> str:
    """Return a shell command that denies the tool on any failure, even if relay cannot be started."""
    return f"{forwarder} --deny-on-failure || exit 2"


def overriding_variable(fixed: Mapping[str, str], *ca_variables: str) -> str:
    """Return a variable that the proxy route needs, but that the agent would take from `fixed` instead, or ""."""
    return next((name for name in ("https_proxy", "HTTPS_PROXY", *ca_variables) if name in fixed), "")


def with_one_proxy(environment: Mapping[str, str], order: Sequence[str]) -> dict[str, str]:
    """Return the environment as an agent sees it that uses the first proxy in `order` for every scheme."""
    proxy = next(filter(None, map(environment.get, order)), "")
    others = {name: value for name, value in environment.items() if name not in PROXY_VARIABLES}
    return others | {"HTTPS_PROXY": proxy, "HTTP_PROXY": proxy}
