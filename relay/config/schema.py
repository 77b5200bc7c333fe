"""Lists every key that the two files may hold: relay's own, and those that the registry's specs bring."""

from functools import partial
from typing import Any

from relay.config.settings import Limits
from relay.net.outbound import PROXY, ROUTES
from relay.spec.agent import AgentSpec
from relay.spec.policy import CALLS, COST, OBSERVE, SCOPES, TOKENS
from relay.spec.registry import Registry
from relay.spec.rules import (
    COUNT,
    FLAG,
    HOST,
    NAME,
    PATH,
    PATTERN,
    RATE,
    TABLE,
    URL,
    Choice,
    Danger,
    Rule,
    Unsupported,
    Use,
    harmless,
    judged,
    risky,
)
from relay.util.jsonio import Json, obj
from relay.util.structs import fields

DOLLARS = Rule(
    "a number of dollars above 0, without quotes", lambda value: type(value) in (int, float) and 0 < value < 1e9
)
REPEATS = Rule("a whole number, 2 or more, without quotes", lambda value: type(value) is int and value > 1)
LIMIT_RULES = {COST: DOLLARS, TOKENS: COUNT, CALLS: COUNT}
_LOOSENS = Danger("loosens your own policy")


def _own_value(use: Use) -> Any:
    """Return what the user's and the system's files give for the same key."""
    value: Any = use.own
    for part in use.key:
        value = obj(value).get(str(part))
    return value


def _unless_lower(use: Use) -> Danger | None:
    return _LOOSENS if use.value > (_own_value(use) or use.value) else None


def _unless_already(loose: object, use: Use) -> Danger | None:
    """The `loose` value is a danger if the user has a policy that does not set it too."""
    return _LOOSENS if use.value == loose != _own_value(use) and use.own.get("policy") else None


def _unless_no_cost_limit(use: Use) -> Danger | None:
    tables = (obj(obj(use.own.get("policy")).get(scope)) for scope in SCOPES)
    return Danger("can loosen a cost limit") if any("max_cost" in table for table in tables) else None


_LIMITS = {f"max_{measure}": judged(rule, _unless_lower) for measure, rule in LIMIT_RULES.items()}
POLICY_SHAPE: Json = {
    "mode": judged(Choice(("enforce", OBSERVE)), partial(_unless_already, OBSERVE)),
    "fail_closed": judged(FLAG, partial(_unless_already, False)),
    "max_repeats": judged(REPEATS, _unless_lower),
    **dict.fromkeys(SCOPES, _LIMITS),
    "deny": [{"tool": harmless(NAME), "arguments": harmless(PATTERN), "reason": harmless(NAME)}],
}


_NESTING = Rule("a whole number from 10 to 150", lambda value: type(value) is int and 10 <= value <= 150)
_RATES = dict.fromkeys(
    ("input", "output", "cache_read", "cache_write", "cache_write_1h"), judged(RATE, _unless_no_cost_limit)
)
_NO_EFFECT = Unsupported("it has no effect in relay")
_GOVERNOR = {
    "provider": risky(
        Choice(("anthropic", "openai", "passthrough")), "rewrites requests", lambda value: value != "anthropic"
    ),
    **dict.fromkeys(("observation_window", "priority", "stability_thresholds"), _NO_EFFECT),
}
_ADAPTIVE = {"version": harmless(COUNT), "acg": _GOVERNOR} | dict.fromkeys(
    ("agent_id", "state", "telemetry", "adaptive_hints", "tool_parallelism", "response_cache"), _NO_EFFECT
)
_MOVED = Unsupported("exporters are set up in plugins.toml")
_POLICY = dict.fromkeys(
    ("unknown_component", "unknown_field", "unsupported_value"), harmless(Choice(("warn", "ignore", "error")))
)
_REDIRECTS = "decides where keys and prompts go"
_WIDENS = "changes what the gateway accepts"
_MUST_STAY_ON = risky(FLAG, "weakens masking", unless=bool)
_OPENS = "lets relay read encrypted traffic"
_ROUTING = {
    "route": risky(Choice(ROUTES), _OPENS, unless=lambda value: value != PROXY),
    "record_hosts": [risky(HOST, _OPENS)],
}

PLUGINS_FILE: Json = {"version": COUNT, "policy": _POLICY, "components": [TABLE]}


def config_shape(registry: Registry) -> Json:
    agents = {name: _agent_table(agent) for name, agent in registry.agents_by_name.items()}
    base_urls = {provider.key: risky(URL, _REDIRECTS) for provider in registry.providers}
    limits = {each.name: risky(COUNT, _WIDENS) for each in fields(Limits)}
    return {
        **_ROUTING,
        "agents": {"cursor": Unsupported()} | agents,
        "upstream": base_urls | {"ca_file": risky(PATH, _REDIRECTS)},
        "gateway": limits | {"max_nesting": risky(_NESTING, _WIDENS), "allowed_hosts": [risky(NAME, _WIDENS)]},
        "logs": {"follow": risky(FLAG, "reads your agents' logs", unless=lambda value: not value)},
        "prices": {"*": _RATES},
        "policy": POLICY_SHAPE,
        "logging": Unsupported("use --log-level"),
        **dict.fromkeys(("plugins", "exporters", "observability", "export"), _MOVED),
    }


def _agent_table(agent: AgentSpec) -> Json:
    command = risky(NAME, "runs a command", unless=lambda value: value == agent.command)
    return {"command": command, **_ROUTING, **agent.settings}


def components_shape(registry: Registry) -> Json:
    """Return the shape of each component's `config` with its `enabled`, by the component's kind."""
    switch = {"enabled": harmless(FLAG)}
    sections = {name: switch | shape for spec in registry.formats.values() for name, shape in spec.sections.items()}
    common = {"version": harmless(COUNT), "policy": _POLICY, "enable_full_payloads": harmless(FLAG)}
    return {
        "observability": switch | common | sections,
        "masking": {"enabled": _MUST_STAY_ON, "metadata_only": _MUST_STAY_ON, "patterns": [harmless(PATTERN)]},
        "pii_redaction": Unsupported('use the "masking" component'),
        **dict.fromkeys(("pricing", "model-pricing"), Unsupported("use [prices] in config.toml")),
        "adaptive": switch | {"policy": _POLICY} | _ADAPTIVE,
        "nemo_guardrails": Unsupported(),
    }
