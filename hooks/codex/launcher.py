"""Gets hooks and routing into Codex for one run, through `-c` overrides."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from relay.apis.providers import OPENAI
from relay.hooks.codex.config import CodexConfig
from relay.hooks.common.launcher import GUARD_SECONDS, AgentPlan, guard_command, overriding_variable
from relay.hooks.common.settings import last_value, option_values, value_at
from relay.masking.known_secrets import credentials_in
from relay.net.outbound import OFF, PROXY, PROXY_VARIABLES, Network
from relay.spec.launch import Invocation
from relay.util.jsonio import Json, obj, objects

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


class CodexPlan(AgentPlan):
    def __init__(self, invocation: Invocation) -> None:
        super().__init__(invocation, OPENAI.name)
        arguments = invocation.arguments
        self._config = config = CodexConfig(invocation)
        self._network = Network({**invocation.environment, **config.dotenv}, ca_variables=("CODEX_CA_CERTIFICATE",))
        self.own_client = ""  # relay's URL is in a flag, which Codex's tools do not inherit
        self.model = last_value(arguments, "-m", "--model") or config.text("model")
        self.if_silent = "Codex opens a session only at the first prompt; if you sent one, run relay doctor codex."
        overrides = self._route() | self._add_hooks() | self._stop_web_search()
        key_variable = config.text("model_providers", config.text("model_provider"), "env_key")
        self.environment |= invocation.stand_in_keys(key_variable or "CODEX_API_KEY")
        ours = [part for key, value in overrides.items() for part in ("-c", f"{key}={_toml(value)}")]
        # The last value of a key wins.
        after = max((span.stop for span, _ in option_values(arguments, "-c", "--config")), default=0)
        self.argv = [*invocation.command, *arguments[:after], *ours, *arguments[after:]]

    def _route(self) -> Json:
        """Return the overrides that route Codex. Under another provider id, it would find no sessions to resume."""
        invocation, config, network = self.invocation, self._config, self._network
        name = "oss" if "--oss" in invocation.arguments else config.text("model_provider") or "openai"
        url_key = ("openai_base_url",) if name == "openai" else ("model_providers", name, "base_url")
        own = config.text(*url_key)
        key_variable = config.text("model_providers", name, "env_key")
        self.credentials = [network.environment.get(key_variable, ""), *credentials_in(config.dotenv)]
        if invocation.route == PROXY and (fixed := overriding_variable(config.dotenv, "SSL_CERT_FILE")):
            self.leave_alone("Model calls", f"Codex's .env sets {fixed}", "export it instead, or try --route base-url")
        elif invocation.route == PROXY:
            self.environment = invocation.proxied(self, network, [own, config.text("chatgpt_base_url")])
        elif invocation.route != OFF and (obstacle := self._obstacle(name)):
            self.leave_alone("Model calls", *obstacle)
        elif invocation.reroutes(self, OPENAI, own, network, "" if own else self._doubt()):
            return {".".join(url_key): OPENAI.client_url(invocation.gateway_url, invocation.chained(OPENAI, own), own)}
        return {}

    def _obstacle(self, name: str) -> tuple[str, str] | None:
        """Return why Codex cannot be given our URL for this provider, and the next step, or None if it can."""
        provider, dotenv = obj(value_at(self._config.settings, "model_providers", name)), self._config.dotenv
        if name != "openai" and not (provider and "." not in name and "aws" not in provider):
            return f"relay cannot give a base URL to Codex's provider {name}", "pass --route proxy"
        if self._config.managed.keys() & {"openai_base_url", "model_providers"}:
            return "managed settings fix Codex's base URL", "pass --route proxy"
        has_proxy = any(map(self._network.environment.get, PROXY_VARIABLES[2:]))
        if has_proxy and "NO_PROXY" in dotenv and not Network({"NO_PROXY": dotenv["NO_PROXY"]}).bypasses_loopback:
            return "Codex's .env would send calls to relay through your proxy", "add 127.0.0.1 to its NO_PROXY"
        return None

    def _doubt(self) -> str:
        """Return why a Codex whose config names no base URL may mean another than the default."""
        if self._network.environment.get(OPENAI.client_variable):
            return f"{OPENAI.client_variable} is set, which some versions of Codex follow"
        if self._config.settings.get("chatgpt_base_url") or self._config.has_workspace_login():
            return "Codex's login may have a backend of its own"
        return ""

    def _add_hooks(self) -> Json:
        self.hook_obstacle = self._config.obstacle_to_hooks()
        if self.hook_obstacle:
            self.notices.append(f"only Codex's traffic is recorded. {self.hook_obstacle}")
        command = self.invocation.forwarder("codex", "--gateway-url", self.invocation.gateway_url)
        events = EVENTS if self.is_routed else EVENTS + _MODEL_EVENTS
        hooks = {event: {"type": "command", "command": command, "timeout": _TIMEOUT} for event in events}
        if self.invocation.policy.guards_tools:
            hooks["PreToolUse"] |= {"command": guard_command(command), "timeout": GUARD_SECONDS}
        self.hooks = "\n".join(f"{event}: {hook['command']}" for event, hook in hooks.items())
        return _hook_overrides(hooks, obj(self._config.overrides.get("hooks")))

    def _stop_web_search(self) -> Json:
        """Switch web search off if a rule covers it. The provider runs those searches, past every hook."""
        policy = self.invocation.policy
        is_ruled = any(selector.covers("web_search") for rule in policy.tool_rules for selector in rule.selectors)
        if not (is_ruled and policy.guards_tools) or self._config.text("web_search") == "disabled":
            return {}
        self.notices.append("Codex's web search is off in this run, since a tool rule covers it and no hook sees it.")
        return {"web_search": "disabled"}


def _hook_overrides(hooks: Mapping[str, Json], own: Json) -> Json:
    """Put our hooks after the user's own `-c` hooks, and mark only ours as trusted."""
    overrides, state = {}, dict(obj(own.get("state")))
    for event, hook in hooks.items():
        groups, name = objects(own.get(event)), re.sub(r"(?<!^)(?=[A-Z])", "_", event).lower()
        identity = {"event_name": name, "hooks": [hook | {"async": False}]}
        canonical = json.dumps(identity, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        digest = hashlib.sha256(canonical.encode())
        state[f"/<session-flags>/config.toml:{name}:{len(groups)}:0"] = {"trusted_hash": f"sha256:{digest.hexdigest()}"}
        overrides[f"hooks.{event}"] = [*groups, {"hooks": [hook]}]
    return overrides | {"hooks.state": state}


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_toml(key)}={_toml(item)}" for key, item in value.items()) + "}"
    return "[" + ",".join(map(_toml, value)) + "]" if isinstance(value, list) else json.dumps(value, ensure_ascii=False)
