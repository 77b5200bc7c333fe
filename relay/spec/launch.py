"""Defines what the wrapper asks of an agent's launcher, and what it gets back."""

import contextlib
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from relay.net.addresses import host_and_port, pattern_of
from relay.net.outbound import BASE_URL, CaBundle, Network, Upstream
from relay.spec.api import Provider
from relay.spec.policy import NO_POLICY, Policy
from relay.util.errors import RelayError
from relay.util.jsonio import Json
from relay.util.structs import Struct, replace

_NO_KEY = "relay-replay-needs-no-key"
# Takes a request's headers and its connection's two ends, and returns why it is refused, or nothing. It may block.
ClientCheck = Callable[[Mapping[str, str], tuple[str, int], tuple[str, int]], str]


class ProxyOffer(Struct, frozen=True):
    """The proxy that the wrapper has ready for one run."""

    url: str  # with the password
    password: str
    folder: Path  # for the files of certificates
    hosts: Sequence[str] = ()  # the known ones, and those that the user has listed
    url_variables: Sequence[str] = ()


class Replay(Struct, frozen=True):
    is_offline: bool  # else it forks, and needs its keys
    skips_tools: bool
    model: str
    apis: frozenset[str]


class Invocation(Struct, frozen=True):
    command: list[str]
    arguments: list[str]
    environment: Mapping[str, str]
    gateway_url: str
    relay: list[str]  # how a hook runs relay, by absolute path
    providers: Sequence[Provider] = ()
    settings: Json = {}  # the agent's table in config.toml
    upstream: Upstream = Upstream()
    flagged: frozenset[str] = frozenset()  # the config keys that were given on the command line
    route: str = BASE_URL
    hook_style: str | None = None
    relay_ports: frozenset[int] = frozenset()  # of other gateways that record to our store
    proxy: ProxyOffer | None = None  # on the proxy route
    policy: Policy = NO_POLICY
    replay: Replay | None = None
    will_run: bool = False  # else the plan is only shown, and the agent may not be asked anything

    @property
    def is_offline(self) -> bool:
        return bool(self.replay and self.replay.is_offline)

    def stand_in_keys(self, *variables: str) -> dict[str, str]:
        """Return fake keys for an offline replay, so that a call which escapes it is refused and not billed."""
        return dict.fromkeys(variables, _NO_KEY) if self.is_offline else {}

    def forwarder(self, agent: str, *options: str) -> str:
        return shlex.join([*self.relay, "hook-forward", agent, *options])

    def chained(self, provider: Provider, own: str | None) -> str | None:
        """Return the upstream to use. The agent's own beats relay's config, since the agent's key is meant for it."""
        configured = self.upstream.base_urls.get(provider.name)
        return configured if provider.key in self.flagged else own or configured

    def reroutes(self, plan: "Plan", provider: Provider, own: str | None, network: Network, doubt: str = "") -> bool:
        """Tell whether the agent is to be given our URL for this provider. If so, `plan` now sends its calls on.

        `own` is the base URL that the agent would have used, and `doubt` is why it may have meant yet another.
        """
        if self.route != BASE_URL:
            return False
        upstream = self.chained(provider, own)
        if doubt and provider.key not in self.flagged:
            plan.leave_alone(provider.calls, doubt, f"pass --route proxy, or name their upstream with {provider.flag}")
            return False
        try:
            network.proxy_for(upstream or provider.default_url)
        except RelayError as error:
            plan.note_unrouted(f"{provider.calls} are left alone, and not recorded: {error}")
            return False
        plan.upstream = replace(plan.upstream.with_base(provider.name, own and upstream), network=network)
        plan.is_routed = True
        return True

    def proxied(self, plan: "Plan", network: Network, urls: Iterable[str] = ()) -> dict[str, str]:
        """Return the variables that send the agent through the proxy route, or none if that is not the route.

        `urls` are those of models that the agent's own settings name.
        """
        if self.proxy is None:
            return {}
        for each in (network, network.of_tools or network):
            each.proxy_for("https://any.invalid")  # everything will go this way, so a SOCKS proxy is refused now
        plan.upstream = replace(plan.upstream, network=network)
        urls = [*urls, *(network.environment.get(name, "") for name in self.proxy.url_variables)]
        own_urls = [url for url in urls if host_and_port(url)]
        hosts = [*own_urls, *self.proxy.hosts]
        bundles = network.ca_bundles(self.proxy.folder)
        plan.opened_hosts = tuple(dict.fromkeys(filter(None, map(pattern_of, hosts))))
        plan.ca_bundles = tuple({*bundles.values()})
        plan.is_routed = True
        if not self.is_offline:
            plan.notices += self._unused_upstreams(plan, has_own_urls=bool(own_urls))
        ca_variables = {name: str(bundle.path) for name, bundle in bundles.items()}
        return ca_variables | network.variables_for_proxy(self.proxy.url, hosts, self.gateway_url)

    def _unused_upstreams(self, plan: "Plan", *, has_own_urls: bool) -> Iterator[str]:
        for provider in self.providers:
            if provider.name not in self.upstream.base_urls or plan.only_provider not in ("", provider.name):
                continue
            flag = provider.flag
            if provider.key in self.flagged and has_own_urls:
                yield f"on the proxy route, {flag} replaces {provider.hosts[0]} alone, and no other host."
            elif provider.key not in self.flagged and not has_own_urls:
                yield f"the proxy route does not use the configured {provider.key}. To send calls there, pass {flag}."


@dataclass
class Plan:
    """Says how to launch an agent. relay writes its files only in `prepare`."""

    argv: list[str]
    upstream: Upstream
    environment: dict[str, str] = field(default_factory=dict)
    only_provider: str = ""
    hooks: str = ""  # for people to read
    notices: list[str] = field(default_factory=list)
    if_silent: str = ""  # the likely cause, should nothing be captured
    credentials: list[str] = field(default_factory=list)
    dotenvs: list[Mapping[str, str]] = field(default_factory=list)  # the variables in files that it may read
    own_client: str | tuple[str, ...] | None = None  # how its User-Agent begins, if relay knows where its calls go
    client_checks: dict[str, ClientCheck] = field(default_factory=dict)  # by how a User-Agent begins
    version: str = ""
    opened_hosts: tuple[str, ...] = ()  # as patterns, on the proxy route
    ca_bundles: tuple[CaBundle, ...] = ()
    is_routed: bool = False  # relay sends the agent's model calls through its gateway
    left_alone: list[str] = field(default_factory=list)  # the notices of those that it does not
    asks_the_enforcer: bool = False  # before each model call, from within the agent
    model: str = ""  # where its arguments or settings name one
    hook_obstacle: str = ""  # why no hook can deny a tool, and the next step, as sentences
    bypasses_proxy: bool = True  # for loopback. Without need, that must not shadow a NO_PROXY of the agent's.
    clients_need_files: bool = False  # so they are removed only once no process has relay's URL
    locks: list[BinaryIO] = field(default_factory=list)  # which `prepare` takes, and the keeper holds too
    outlives_launch: bool = False  # its work goes on in the background

    @property
    def can_deny_tools(self) -> bool:
        return False

    def prepare(self, undo: contextlib.ExitStack) -> None:
        """Write the files that the launch needs, for `undo` to remove."""

    def has_detached_clients(self) -> bool:
        """Tell whether a process is running that has relay's URL, though not in its environment."""
        return False

    def leave_alone(self, calls: str, cause: str, mend: str = "pass --route proxy") -> None:
        self.note_unrouted(f"{calls} are left alone, and not recorded: {cause}. To record them, {mend}.")

    def note_unrouted(self, notice: str) -> None:
        self.notices.append(notice)
        self.left_alone.append(notice)
