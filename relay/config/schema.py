"""Every key that the two files may hold. A dict is a table ("*" is any key); a list holds the schema of its items."""

import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from relay.config.settings import Limits
from relay.net import host_and_port


@dataclass(frozen=True)
class Rule:
    wanted: str
    accepts: Callable[[Any], object]


@dataclass(frozen=True)
class Unsupported:
    """NeMo Relay has it and we do not."""

    advice: str = ""


@dataclass(frozen=True)
class Choice:
    values: tuple[str, ...]
    unsupported: tuple[str, ...] = ()


def _is_pattern(value: Any) -> bool:
    try:
        return isinstance(value, str) and bool(re.compile(value))
    except re.error:
        return False


TEXT = Rule("a string, in quotes", lambda value: isinstance(value, str))
NAME = Rule("a string that is not empty", lambda value: isinstance(value, str) and value.strip() and "\0" not in value)
FLAG = Rule("true or false, without quotes", lambda value: isinstance(value, bool))
COUNT = Rule("a whole number above 0, without quotes", lambda value: type(value) is int and value > 0)
RATE = Rule("a number of dollars, 0 or more", lambda value: type(value) in (int, float) and 0 <= value < 1e9)
URL = Rule(
    "a URL that starts with http:// or https://", lambda value: isinstance(value, str) and host_and_port(value.strip())
)
TABLE = Rule("a table", lambda value: isinstance(value, dict))
SCALAR = Rule("a string or a number", lambda value: isinstance(value, str | int | float))
PATTERN = Rule("a valid regular expression", _is_pattern)
TEMPLATE = Rule("a file name that contains {session_id}", lambda value: NAME.accepts(value) and "{session_id}" in value)
NESTING = Rule("a whole number from 10 to 150", lambda value: type(value) is int and 10 <= value <= 150)

_AGENT = {"command": NAME}
_MOVED = Unsupported("exporters are set up in plugins.toml")
CONFIG: dict[str, Any] = {
    "agents": {
        "hermes": _AGENT | {"hooks_path": NAME},
        "claude": _AGENT,
        "claude-code": _AGENT,
        "codex": _AGENT,
        "cursor": Unsupported(),
    },
    "upstream": {"openai_base_url": URL, "anthropic_base_url": URL, "ca_file": NAME},
    "gateway": {each.name: COUNT for each in fields(Limits)} | {"max_nesting": NESTING, "allowed_hosts": [NAME]},
    "prices": {"*": dict.fromkeys(("input", "output", "cache_read", "cache_write", "cache_write_1h"), RATE)},
    "logging": Unsupported("use --log-level"),
    **dict.fromkeys(("plugins", "exporters", "observability", "export"), _MOVED),
}

_POLICY = dict.fromkeys(
    ("unknown_component", "unknown_field", "unsupported_value"), Choice(("warn", "ignore", "error"))
)
_HTTP = {"headers": {"*": TEXT}, "header_env": {"*": NAME}, "timeout_millis": COUNT}
_ATOF_FILE = {"output_directory": NAME, "filename": NAME, "mode": Choice(("append", "overwrite"))}
_ATOF_STREAM = _HTTP | {"url": URL, "transport": Choice(("http_post",), ("websocket", "ndjson")), "name": TEXT}
_OTLP = _HTTP | {
    "endpoint": URL,
    "transport": Choice(("http_binary", "grpc")),
    "resource_attributes": {"*": SCALAR},
    **dict.fromkeys(("project_name", "service_name", "service_namespace", "service_version"), NAME),
    "instrumentation_scope": NAME,
}
_OTLP_LIST = [_OTLP | {"type": Choice(("openinference",), ("full", "gen_ai"))}]

PLUGINS: dict[str, Any] = {"version": COUNT, "policy": _POLICY, "components": [TABLE]}
COMPONENTS: dict[str, Any] = {
    "observability": {
        "version": COUNT,
        "policy": _POLICY,
        "enable_full_payloads": FLAG,
        "atif": {
            "enabled": FLAG,
            "output_directory": NAME,
            "filename_template": TEMPLATE,
            **dict.fromkeys(("agent_name", "agent_version", "model_name"), NAME),
            "tool_definitions": [TABLE],
            "extra": TABLE,
            "storage": Unsupported("trajectories are written to output_directory"),
        },
        "atof": _ATOF_FILE
        | {
            "enabled": FLAG,
            "endpoints": [_ATOF_STREAM],
            "sinks": [_ATOF_FILE | _ATOF_STREAM | {"type": Choice(("file", "stream"))}],
        },
        "openinference": _OTLP | {"enabled": FLAG},
        "opentelemetry": {
            "enabled": FLAG,
            "endpoints": _OTLP_LIST,
            "traces": _OTLP_LIST,
            "endpoint": Unsupported("only OpenInference spans are written; use the openinference section"),
            "logs": Unsupported(),
            "metrics": Unsupported(),
        },
    },
    "masking": {"patterns": [PATTERN], "metadata_only": FLAG},
    "pii_redaction": Unsupported('use the "masking" component'),
    **dict.fromkeys(("pricing", "model-pricing"), Unsupported("use [prices] in config.toml")),
    **dict.fromkeys(("adaptive", "nemo_guardrails"), Unsupported()),
}
