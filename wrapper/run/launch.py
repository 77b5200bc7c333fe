"""Plans a wrapped run from its settings and flags, and refuses one that cannot work."""

import logging
import os
import shlex
import shutil
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import click

from relay.config.policy import RUN
from relay.config.settings import PROXY, Settings
from relay.gateway.keys import KeyCheck
from relay.net.addresses import is_loopback, listen, url_of
from relay.net.outbound import Network
from relay.spec.agent import AgentSpec
from relay.spec.api import Provider
from relay.spec.launch import Invocation, Plan
from relay.util.errors import RelayError
from relay.util.jsonio import Json
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal
from relay.wrapper.run.policy_checks import check_policy
from relay.wrapper.run.preflight import checked_upstreams, outer_proxy, relay_command, relay_ports
from relay.wrapper.run.proxy_route import ProxyRoute
from relay.wrapper.run.wrapped_run import Run

if TYPE_CHECKING:
    from relay.policy.replay.playback import Playback

log = logging.getLogger("relay")


@dataclass(frozen=True)
class Launch:
    settings: Settings
    agent: AgentSpec | None
    command: list[str]  # empty for the agent's configured command
    arguments: list[str]
    flagged: frozenset[str] = frozenset()
    bind: str | None = None
    flagged_route: str | None = None
    hook_style: str | None = None
    metadata: Json = field(default_factory=dict)
    flagged_hosts: Sequence[str] = ()
    playback: "Playback | None" = None

    @property
    def agent_settings(self) -> Json:
        return self.settings.agents.get(self.agent.name if self.agent else "", {})

    @property
    def route(self) -> str:
        return self.flagged_route or self.agent_settings.get("route") or self.settings.route

    @property
    def has_run_limit(self) -> bool:
        return any(limit.scope == RUN for limit in self.settings.policy.limits)

    @property
    def _flagged_providers(self) -> list[Provider]:
        return [each for each in REGISTRY.providers if each.key in self.flagged]

    def _proxy_route(self, *, listens: bool) -> ProxyRoute | None:
        listed = [*self.flagged_hosts, *self.agent_settings.get("record_hosts", ()), *self.settings.record_hosts]
        return ProxyRoute(listed, listens=listens) if self.route == PROXY else None

    def full_command(self) -> list[str]:
        if self.command or not self.agent:
            return self.command
        configured = self.agent_settings.get("command") or self.agent.command
        if os.path.isfile(path := os.path.expanduser(configured)):  # a path with spaces needs no quotes
            return [path]
        try:
            first, *rest = shlex.split(configured)
        except ValueError as error:
            raise RelayError(f"cannot read agents.{self.agent.command}.command: {error}. Fix its quotes.") from None
        return [os.path.expanduser(first), *rest]

    def plan(self, gateway_url: str, proxy: ProxyRoute | None = None) -> Plan:
        proxy = proxy or self._proxy_route(listens=False)
        invocation = Invocation(
            self.full_command(),
            self.arguments,
            os.environ,
            gateway_url,
            relay_command(),
            REGISTRY.providers,
            self.agent_settings,
            self.settings.upstream,
            self.flagged,
            self.route,
            self.hook_style,
            relay_ports(),
            proxy.offer if proxy else None,
            self.settings.policy,
            self.playback.replay if self.playback else None,
        )
        plan = (self.agent or REGISTRY.program).plan(invocation)
        bypass = Network().bypass_for_loopback() if plan.bypasses_proxy else {}
        plan.environment = {"NEMO_RELAY_GATEWAY_URL": gateway_url} | bypass | plan.environment
        plan.credentials += [proxy.password] if proxy else []
        return plan

    def require_executable(self) -> None:
        if not shutil.which(name := self.full_command()[0]):
            mend = (
                f"Install it ({self.agent.install}), or set agents.{self.agent.command}.command in config.toml."
                if self.agent
                else ""
            )
            raise RelayError(f"cannot find {name} on PATH. {mend or 'Check its spelling, and that it is executable.'}")

    def fitted_to_outer_run(self) -> "Launch":
        """Calls that we know only from hooks would be counted again by an outer run's proxy, so route them too."""
        if not (self.agent and self.route != PROXY and outer_proxy()) or self.plan("http://127.0.0.1:PORT").is_routed:
            return self
        log.info("this run is inside one on the proxy route, so it takes that route too.")
        return replace(self, flagged_route=PROXY)

    def dry_run(self) -> None:
        plan = self.plan(f"http://{self.bind or '127.0.0.1:PORT'}")
        click.echo(self._describe(plan))
        self._check_policy(plan)
        for notice in plan.notices:
            log.warning("%s", notice)

    def run(self, *, show_plan: bool) -> int:
        self.require_executable()
        listener = self._listen()
        proxy = self._proxy_route(listens=True)
        plan = self.plan(url_of(listener), proxy)
        self._check_policy(plan)
        upstreams = checked_upstreams(plan.upstream, listener, plan.only_provider)
        upstreams.flagged = self._flagged_providers
        upstreams.keys = KeyCheck(os.environ, plan.dotenvs)
        upstreams.own_client = plan.own_client
        if show_plan:
            click.echo(self._describe(plan), err=True)
        return Run(self, plan, upstreams, listener, proxy).run()

    def _check_policy(self, plan: Plan) -> None:
        if plan.outlives_launch and self.has_run_limit and not self.settings.policy.only_observes:
            raise RelayError(
                "a run's budget ends with this command, so it cannot hold for a background session. Set the limit "
                "under [policy.session] or [policy.day] in config.toml instead."
            )
        check_policy(self.settings, plan, self.agent.title if self.agent else "this program")

    def _listen(self) -> socket.socket:
        if self.bind and not is_loopback(self.bind.rpartition(":")[0].strip("[]")):
            raise RelayError(f"a wrapped run listens on loopback only, unlike {self.bind}. Use 127.0.0.1:PORT.")
        return listen(self.bind or "127.0.0.1:0")

    def _describe(self, plan: Plan) -> str:
        from relay.wrapper.render.plan import describe_plan

        return terminal.inert(describe_plan(plan, self.settings, self.route, self._flagged_providers))
