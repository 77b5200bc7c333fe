"""Gets our plugin and routing into OpenCode for one run, through its environment.

OpenCode takes base URLs from more places than we can read, so none of them is overridden. The plugin turns a call aside
only if its URL is the one that the gateway will send it on to. Without the plugin, we set the variables that OpenCode
falls back on last. Either way, a wrong guess about its own calls costs only their record.
"""

import json
from pathlib import Path

from relay.hooks.common.launcher import AgentPlan
from relay.hooks.common.settings import option_values, read_dotenvs, shadowed_for_tools
from relay.hooks.opencode.config import INLINE_CONFIG, VENDORS, Config, Endpoint
from relay.net.addresses import host_and_port
from relay.net.outbound import BASE_URL, Network
from relay.spec.launch import Invocation
from relay.util.jsonio import Json

_PLUGIN = Path(__file__).resolve().with_name("plugin.js").as_uri()
_OWN_SERVICE = "https://opencode.ai"  # whose models it uses until it is given others


class OpenCodePlan(AgentPlan):
    def __init__(self, invocation: Invocation) -> None:
        super().__init__(invocation)
        self._config = config = Config(invocation.environment, invocation.arguments)
        # Bun knows no ALL_PROXY.
        known = {name: value for name, value in invocation.environment.items() if name.upper() != "ALL_PROXY"}
        self._network = Network(known, of_tools=Network(invocation.environment))
        self.environment = invocation.proxied(self, self._network, [*config.named_urls(), _OWN_SERVICE])
        self._endpoints = self._find_endpoints() if invocation.route == BASE_URL else []
        if invocation.arguments[:1] == ["attach"] or any(option_values(invocation.arguments, "--attach")):
            self.hook_obstacle = "OpenCode's server runs the tools. Launch that under relay: relay opencode -- serve."
            self.leave_alone("Model calls", "OpenCode's server makes them", "run relay opencode -- serve")
        if "--pure" in invocation.arguments or config.is_on("OPENCODE_PURE"):
            self._do_without_plugin("OpenCode's pure mode loads no plugin", "Run it without --pure and OPENCODE_PURE.")
        elif config.inline is None:
            self._do_without_plugin(f"{INLINE_CONFIG} is no JSON that relay can add to", "Correct it, or unset it.")
        # Tool rules are worth the wait for npm.
        elif not invocation.policy.tool_rules and (folder := config.folder_awaiting_packages()):
            cause = f"OpenCode has yet to install its packages in {folder}"
            self._do_without_plugin(cause, "One run of it online does that.")
        else:
            self._add_plugin(config.inline)

    def _add_plugin(self, inline: Json) -> None:
        policy = self.invocation.policy
        options: Json = {"gateway": self.invocation.gateway_url}
        if policy.tool_rules and policy.failure_mode:
            options["rules"] = policy.failure_mode
        if self.invocation.route == BASE_URL:
            options["routes"] = {}
        for endpoint in self._endpoints:
            if ours := self._our_url(endpoint):
                theirs = endpoint.url or endpoint.dialect.default_url
                options["routes"] |= {theirs + ending: ours + ending for ending in endpoint.dialect.endings}
        plugins = inline["plugin"] if isinstance(inline.get("plugin"), list) else []
        self.environment[INLINE_CONFIG] = json.dumps(inline | {"plugin": [*plugins, [_PLUGIN, options]]})
        self.own_client = ""  # only the plugin is given relay's URL
        self.hooks = f"a plugin, for this run: {_PLUGIN}"
        self.if_silent = (
            "OpenCode was given no prompt, or relay's plugin was not loaded and its traffic was not routed."
        )

    def _do_without_plugin(self, cause: str, mend: str) -> None:
        self.hook_obstacle = f"{cause}. {mend}"
        self.hooks = f"none: {cause}"
        self.own_client = "opencode/"  # its tools inherit the variables
        dotenvs = read_dotenvs()
        self.dotenvs = list(dotenvs.values())
        for endpoint in self._endpoints:
            if (variable := endpoint.dialect.variable) and not endpoint.is_configured:
                doubt = "" if endpoint.url else shadowed_for_tools(variable, dotenvs)
                if ours := self._our_url(endpoint, doubt):
                    self.environment[variable] = ours
            elif endpoint.is_configured or endpoint.name == self._config.provider:
                obstacle = "without the plugin, relay cannot change their URL, even by a flag"
                self.leave_alone(f"Calls to {endpoint.name}", obstacle)
        lost = "commands' exit codes are not" if self.environment else "nothing is"
        self.notices.append(f"relay's plugin is left out, so {lost} recorded: {cause}. {mend}")
        self.if_silent = "relay's plugin was left out, and no call came through relay. Try --route proxy."

    def _find_endpoints(self) -> list[Endpoint]:
        """Return at most one endpoint for each of relay's upstreams. The starting model has the first claim."""
        config, name = self._config, self._config.provider
        chosen = config.endpoint_of(name, config.model) if name else None
        if name and config.has_login(name):
            self.leave_alone(f"Calls to {name}", "they are made with a login, and not with a key")
        elif name and not chosen:
            self.leave_alone(f"Calls to {name}", "relay cannot stand in for that provider")
        by_provider: dict[str, Endpoint] = {}
        for endpoint in (chosen, *map(config.endpoint_of, VENDORS)):
            if endpoint and not config.has_login(endpoint.name):
                by_provider.setdefault(endpoint.dialect.provider.name, endpoint)
        return list(by_provider.values())

    def _our_url(self, endpoint: Endpoint, doubt: str = "") -> str:
        """Return the base URL at the gateway that leads to the endpoint, or "" if its calls are left alone."""
        provider, version, (ending, *_), _ = endpoint.dialect
        upstream = self.invocation.chained(provider, endpoint.url) or endpoint.dialect.default_url
        if not host_and_port(upstream) or "?" in endpoint.url:
            self.leave_alone(f"Calls to {endpoint.name}", "its base URL is no plain address")
            return ""
        wanted = upstream + ending if upstream == endpoint.url else provider.url_for(upstream, version + ending)
        # The gateway knows whose a path is by its prefix if the provider has one, and else by its version.
        prefixes = ("", version) if provider.path_prefix else (version, "")
        prefix = next((each for each in prefixes if provider.url_for(upstream, each + ending) == wanted), None)
        if prefix is None or not self.invocation.reroutes(self, provider, upstream, self._network, doubt):
            return ""
        return self.invocation.gateway_url + provider.path_prefix + prefix
