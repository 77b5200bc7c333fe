"""Lists every key that the two files may hold: relay's own, and those that the registry's specs bring."""

from dataclasses import fields

from relay.config.policy import POLICY_SHAPE, unless_no_cost_limit
from relay.config.settings import Limits
from relay.net.outbound import PROXY, ROUTES
from relay.spec.agent import AgentSpec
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
    Rule,
    Unsupported,
    harmless,
    judged,
    risky,
)
from relay.util.jsonio import Json

_NESTING = Rule("a whole number from 10 to 150", lambda value: type(value) is int and 10 <= value <= 150)
_RATES = dict.fromkeys(
    ("input", "output", "cache_read", "cache_write", "cache_write_1h"), judged(RATE, unless_no_cost_limit)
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
