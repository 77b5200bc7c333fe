"""Gets our plugin and routing into OpenCode for one run, through its environment.

OpenCode takes base URLs from more places than we can read, so none of them is overridden. The plugin turns a call aside
only if its URL is the one that the gateway will send it on to. Without the plugin, we set the variables that OpenCode
falls back on last. Either way, a wrong guess about its own calls costs only their record.
"""

import json
from pathlib import Path

from relay.hooks.common.arguments import option_values
from relay.hooks.common.settings import Dotenvs, read_dotenvs, shadowed_for_tools
from relay.hooks.opencode.config import INLINE_CONFIG, VENDORS, Config, Endpoint, endpoint_of, named_urls
from relay.net.addresses import host_and_port
from relay.net.outbound import BASE_URL, Network
from relay.spec.launch import Invocation, Plan
from relay.util.jsonio import Json

_PLUGIN = Path(__file__).resolve().with_name("plugin.js").as_uri()
_OWN_SERVICE = "https://opencode.ai"  # whose models it uses until it is given others
_MEND = "pass --route proxy"


def plan(invocation: Invocation) -> Plan:
    config = Config(invocation.environment, invocation.arguments)
    result = Plan([*invocation.command, *invocation.arguments], invocation.upstream)
    result.if_silent = "OpenCode was given no prompt, or relay's plugin was not loaded and its traffic was not routed."
    # Bun knows no ALL_PROXY.
    known = {name: value for name, value in invocation.environment.items() if name.upper() != "ALL_PROXY"}
    network = Network(known, of_tools=Network(invocation.environment))
    result.environment = dict(invocation.proxied(result, network, [*named_urls(config), _OWN_SERVICE]))
    endpoints = _endpoints(config, result) if invocation.route == BASE_URL else []
    if _is_attached(invocation.arguments):
        result.hook_obstacle = "OpenCode's server runs the tools. Launch that under relay: relay opencode -- serve."
        result.leave_alone("Model calls", "OpenCode's server makes them", "run relay opencode -- serve")
    obstacle, mend = _obstacle_to_plugin(invocation, config)
    if obstacle:
        result.hook_obstacle = f"{obstacle}. {mend}"
        result.hooks = f"none: {obstacle}"
        _do_without_plugin(invocation, config, result, endpoints, network)
        lost = "commands' exit codes are not" if result.environment else "nothing is"
        result.notices.append(f"relay's plugin is left out, so {lost} recorded: {obstacle}. {mend}")
        result.if_silent = "relay's plugin was left out, and no call came through relay. Try --route proxy."
        return result
    result.can_deny_tools = not result.hook_obstacle
    result.own_client = ""  # only the plugin is given relay's URL
    options: Json = {"gateway": invocation.gateway_url}
    if invocation.policy.tool_rules and invocation.policy.failure_mode:
        options["rules"] = invocation.policy.failure_mode
    if invocation.route == BASE_URL:
        options["routes"] = {}
        for endpoint in endpoints:
            options["routes"] |= _routes_for(invocation, result, endpoint, network)
    result.environment[INLINE_CONFIG] = _with_plugin(config.inline or {}, options)
    result.hooks = f"a plugin, for this run: {_PLUGIN}"
    return result


def _do_without_plugin(
    invocation: Invocation, config: Config, result: Plan, endpoints: list[Endpoint], network: Network
) -> None:
    result.own_client = "opencode/"  # its tools inherit the variables
    dotenvs = read_dotenvs()
    result.dotenvs = list(dotenvs.values())
    for endpoint in endpoints:
        if endpoint.dialect.variable and not endpoint.is_configured:
            result.environment |= _variable_for(invocation, result, endpoint, network, dotenvs)
        elif endpoint.is_configured or endpoint.name == config.model[0]:
            cause = "without the plugin, relay cannot change their URL, even by a flag"
            result.leave_alone(f"Calls to {endpoint.name}", cause, _MEND)


def _is_attached(arguments: list[str]) -> bool:
    return arguments[:1] == ["attach"] or any(option_values(arguments, "--attach"))


def _obstacle_to_plugin(invocation: Invocation, config: Config) -> tuple[str, str]:
    """Return the cause and the next step, or two empty strings."""
    if "--pure" in invocation.arguments or config.is_on("OPENCODE_PURE"):
        return "OpenCode's pure mode loads no plugin", "Run it without --pure and OPENCODE_PURE."
    if config.inline is None:
        return f"{INLINE_CONFIG} is no JSON that relay can add to", "Correct it, or unset it."
    # Tool rules are worth the wait for npm.
    if not invocation.policy.tool_rules and (folder := config.folder_awaiting_packages()):
        return f"OpenCode has yet to install its packages in {folder}", "One run of it online does that."
    return "", ""


def _with_plugin(inline: Json, options: Json) -> str:
    theirs = inline.get("plugin")
    return json.dumps(inline | {"plugin": [*(theirs if isinstance(theirs, list) else []), [_PLUGIN, options]]})


def _endpoints(config: Config, result: Plan) -> list[Endpoint]:
    """Return at most one endpoint for each of relay's upstreams. The starting model has the first claim."""
    name, model = config.model
    chosen = endpoint_of(config, name, model) if name else None
    if name and config.has_login(name):
        result.leave_alone(f"Calls to {name}", "they are made with a login, and not with a key", _MEND)
    elif name and not chosen:
        result.leave_alone(f"Calls to {name}", "relay cannot stand in for that provider", _MEND)
    by_provider: dict[str, Endpoint] = {}
    for endpoint in (chosen, *(endpoint_of(config, vendor) for vendor in VENDORS)):
        if endpoint and not config.has_login(endpoint.name):
            by_provider.setdefault(endpoint.dialect.provider.name, endpoint)
    return list(by_provider.values())


def _routes_for(invocation: Invocation, result: Plan, endpoint: Endpoint, network: Network) -> dict[str, str]:
    if not (ours := _our_url(invocation, result, endpoint, network)):
        return {}
    theirs = endpoint.url or endpoint.dialect.default_url
    return {theirs + ending: ours + ending for ending in endpoint.dialect.endings}


def _variable_for(
    invocation: Invocation, result: Plan, endpoint: Endpoint, network: Network, dotenvs: Dotenvs
) -> dict[str, str]:
    variable = endpoint.dialect.variable
    doubt = "" if endpoint.url else shadowed_for_tools(variable, dotenvs)
    ours = _our_url(invocation, result, endpoint, network, doubt)
    return {variable: ours} if ours else {}


def _our_url(invocation: Invocation, result: Plan, endpoint: Endpoint, network: Network, doubt: str = "") -> str:
    """Return the base URL at the gateway that leads to the endpoint, or "" if its calls are left alone."""
    provider, version, (ending, *_), _ = endpoint.dialect
    upstream = invocation.chained(provider, endpoint.url) or endpoint.dialect.default_url
    is_plain = bool(host_and_port(upstream)) and "?" not in endpoint.url
    if not is_plain:
        result.leave_alone(f"Calls to {endpoint.name}", "its base URL is no plain address", _MEND)
        return ""
    is_own = upstream == endpoint.url
    wanted = upstream + ending if is_own else provider.url_for(upstream, version + ending)
    # The gateway knows whose a path is by its prefix if the provider has one, and else by its version.
    prefixes = ("", version) if provider.path_prefix else (version, "")
    prefix = next((each for each in prefixes if provider.url_for(upstream, each + ending) == wanted), None)
    if prefix is None or not invocation.reroutes(result, provider, upstream, network, doubt):
        return ""
    return invocation.gateway_url + provider.path_prefix + prefix
