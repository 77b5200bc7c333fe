"""Gets hooks and routing into Codex for one run, through `-c` overrides."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from relay.apis.providers import OPENAI
from relay.hooks.codex.config import (
    apply_override,
    dotenv_of,
    effective_config,
    has_workspace_login,
    managed_config,
    obstacle_to_hooks,
)
from relay.hooks.common.arguments import GUARD_SECONDS, guard_command, last_value, option_values
from relay.masking.known_secrets import credentials_in
from relay.net.outbound import OFF, PROXY, PROXY_VARIABLES, Network
from relay.spec.launch import Invocation, Plan
from relay.util.jsonio import Json, obj, objects, string

EVENTS = (
    "SessionStart",
    "SessionEnd",
    "UserPromptSubmit",
    "PreToolUse",
    "PermissionRequest",
    "PostToolUse",
    "SubagentStart",
    "SubagentStop",
    "Stop",
    "Interrupt",
    "PreCompact",
    "PostCompact",
)
_MODEL_EVENTS = ("PreModelRequest", "PostModelRequest")  # they only repeat what the traffic says
_TIMEOUT = 3  # Codex caps some timeouts at this before it hashes a hook, and skips a hook whose hash differs


def plan(invocation: Invocation) -> Plan:
    arguments = list(invocation.arguments)
    flags: Json = {}
    given = list(option_values(arguments, "-c", "--config"))
    for _, override in [*option_values(invocation.command, "-c", "--config"), *given]:
        apply_override(flags, override)
    config = effective_config(invocation, flags)
    result = Plan([], invocation.upstream, only_provider=OPENAI.name)
    result.own_client = ""  # relay's URL is in a flag, which Codex's tools do not inherit
    routing = _route(invocation, config, result)
    provider = obj(obj(config.get("model_providers")).get(string(config.get("model_provider"))))
    result.environment |= invocation.stand_in_keys(string(provider.get("env_key")) or "CODEX_API_KEY")
    result.model = last_value(arguments, "-m", "--model") or string(config.get("model"))
    result.hook_obstacle = obstacle_to_hooks(invocation, config, flags)
    result.can_deny_tools = not result.hook_obstacle
    if result.hook_obstacle:
        result.notices.append(f"only Codex's traffic is recorded. {result.hook_obstacle}")
    command = invocation.forwarder("codex", "--gateway-url", invocation.gateway_url)
    events = EVENTS if routing or result.proxying else EVENTS + _MODEL_EVENTS
    hooks: dict[str, Json] = {event: {"type": "command", "command": command, "timeout": _TIMEOUT} for event in events}
    if invocation.policy.guards_tools:
        hooks["PreToolUse"] |= {"command": guard_command(command), "timeout": GUARD_SECONDS}
    overrides = routing | _hook_overrides(hooks, obj(flags.get("hooks"))) | _web_search(invocation, config, result)
    ours = [part for key, value in overrides.items() for part in ("-c", f"{key}={_toml(value)}")]
    after = given[-1][0].stop if given else 0  # the last value of a key wins
    result.argv = [*invocation.command, *arguments[:after], *ours, *arguments[after:]]
    result.hooks = "\n".join(f"{event}: {hook['command']}" for event, hook in hooks.items())
    result.if_silent = "Codex opens a session only at the first prompt; if you sent one, run relay doctor codex."
    return result


def _route(invocation: Invocation, config: Json, result: Plan) -> Json:
    """Return the overrides that route Codex. Under another provider id, it would not find its sessions to resume."""
    dotenv = dotenv_of(invocation)
    network = Network({**invocation.environment, **dotenv}, ca_variables=("CODEX_CA_CERTIFICATE",))
    name = "oss" if "--oss" in invocation.arguments else string(config.get("model_provider")) or "openai"
    provider = obj(obj(config.get("model_providers")).get(name))
    own = string(config.get("openai_base_url") if name == "openai" else provider.get("base_url"))
    result.credentials = [network.environment.get(string(provider.get("env_key")), ""), *credentials_in(dotenv)]
    if invocation.route == PROXY:
        _go_by_proxy(invocation, network, dotenv, [own, string(config.get("chatgpt_base_url"))], result)
    elif invocation.route != OFF and (obstacle := _obstacle(name, provider, network, dotenv)):
        result.leave_alone("Model calls", *obstacle)
    elif invocation.reroutes(result, OPENAI, own or None, network, "" if own else _doubt(invocation, config, network)):
        key = "openai_base_url" if name == "openai" else f"model_providers.{name}.base_url"
        return {key: OPENAI.client_url(invocation.gateway_url, invocation.chained(OPENAI, own or None), own)}
    return {}


def _go_by_proxy(invocation: Invocation, network: Network, dotenv: Json, urls: list[str], result: Plan) -> None:
    if fixed := [name for name in (*PROXY_VARIABLES[:2], "SSL_CERT_FILE") if name in dotenv]:
        result.leave_alone("Model calls", f"Codex's .env sets {fixed[0]}", "export it instead, or try --route base-url")
    else:
        result.environment = invocation.proxied(result, network, urls)


def _obstacle(name: str, provider: Json, network: Network, dotenv: dict[str, str]) -> tuple[str, str] | None:
    """Return why Codex cannot be given our URL, and the next step, or None if it can."""
    if name != "openai" and not (provider and "." not in name and "aws" not in provider):
        return f"relay cannot give a base URL to Codex's provider {name}", "pass --route proxy"
    if managed_config().keys() & {"openai_base_url", "model_providers"}:
        return "managed settings fix Codex's base URL", "pass --route proxy"
    has_proxy = any(map(network.environment.get, PROXY_VARIABLES[2:]))
    if has_proxy and "NO_PROXY" in dotenv and not Network({"NO_PROXY": dotenv["NO_PROXY"]}).bypasses_loopback:
        return "Codex's .env would send calls to relay through your proxy", "add 127.0.0.1 to its NO_PROXY"
    return None


def _doubt(invocation: Invocation, config: Json, network: Network) -> str:
    """Return why a Codex whose config names no base URL may mean another than the default."""
    if network.environment.get(OPENAI.client_variable):
        return f"{OPENAI.client_variable} is set, which some versions of Codex follow"
    if config.get("chatgpt_base_url") or has_workspace_login(invocation):
        return "Codex's login may have a backend of its own"
    return ""


def _web_search(invocation: Invocation, config: Json, result: Plan) -> Json:
    """Switch web search off if a rule covers it. The provider runs those searches, past every hook."""
    policy = invocation.policy
    selectors = (selector for rule in policy.tool_rules for selector in rule.selectors)
    is_ruled = any(selector.covers("web_search") for selector in selectors)
    if not (is_ruled and policy.guards_tools) or config.get("web_search") == "disabled":
        return {}
    result.notices.append("Codex's web search is off in this run, since a tool rule covers it and no hook sees it.")
    return {"web_search": "disabled"}


def _hook_overrides(hooks: Mapping[str, Json], own: Json) -> Json:
    """Put our hooks after the user's own `-c` hooks, and mark only ours as trusted."""
    overrides, state = {}, dict(obj(own.get("state")))
    for event, hook in hooks.items():
        groups, name = objects(own.get(event)), re.sub(r"(?<!^)(?=[A-Z])", "_", event).lower()
        identity = {"event_name": name, "hooks": [hook | {"async": False}]}
        digest = hashlib.sha256(
            json.dumps(identity, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
        )
        state[f"/<session-flags>/config.toml:{name}:{len(groups)}:0"] = {"trusted_hash": f"sha256:{digest.hexdigest()}"}
        overrides[f"hooks.{event}"] = [*groups, {"hooks": [hook]}]
    return overrides | {"hooks.state": state}


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_toml(key)}={_toml(item)}" for key, item in value.items()) + "}"
    return "[" + ",".join(map(_toml, value)) + "]" if isinstance(value, list) else json.dumps(value, ensure_ascii=False)
