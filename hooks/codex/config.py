"""Finds Codex's settings as it does. Checked against Codex 0.177.3."""

import base64
import contextlib
import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path

from relay.hooks.common.arguments import last_value, option_values
from relay.hooks.common.settings import merged, read_dotenv
from relay.masking.known_secrets import credentials_in
from relay.spec.launch import Invocation
from relay.util.files import decode_text
from relay.util.git import nearest_repository
from relay.util.jsonio import Json, obj, parse_object, string

_SYSTEM = Path("/etc/codex")
_HOOKS_FEATURE = ("hooks", "codex_hooks")  # the second is its former name
_PERSONAL_PLANS = ("", "free", "go", "plus", "pro", "prolite", "team")


def home_of(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("CODEX_HOME") or Path.home() / ".codex")


def dotenv_of(invocation: Invocation) -> dict[str, str]:
    """Return the variables of Codex's `.env`, which beat the environment."""
    values = read_dotenv(home_of(invocation.environment) / ".env")
    return {name: value for name, value in values.items() if not name.upper().startswith("CODEX_")}


def credentials_of(home: Path, environment: Mapping[str, str]) -> list[str]:
    """Return the credentials of Codex's login, its `.env` and every provider that it is set up for."""
    dotenv = read_dotenv(home / ".env")
    variables = {**environment, **dotenv}
    found = credentials_in(dotenv)
    for provider in map(obj, obj(_read(home / "config.toml").get("model_providers")).values()):
        found += [variables.get(string(provider.get("env_key")), ""), string(provider.get("experimental_bearer_token"))]
    with contextlib.suppress(OSError):
        login = parse_object((home / "auth.json").read_bytes()) or {}
        found.append(string(login.get("OPENAI_API_KEY")))
    return found


def managed_config() -> Json:
    """Return the managed config, which beats even the command line."""
    return _read(_SYSTEM / "managed_config.toml")


def obstacle_to_hooks(invocation: Invocation, config: Json, flags: Json) -> str:
    """Return why Codex will not run relay's hooks and the next step, or nothing if it will."""
    path = _SYSTEM / "requirements.toml"
    required = _read(path)
    if required.get("allow_managed_hooks_only") or _hooks_feature(required) is False:
        return f"{path} keeps Codex from running relay's hooks. Ask your administrator to allow hooks."
    if config.get("allow_managed_hooks_only"):
        return "Codex's allow_managed_hooks_only keeps it from running relay's hooks. Remove that setting."
    if any(option_values(invocation.arguments, "--remote")):
        return "With --remote, another Codex runs the tools. Launch that one under relay."
    # Highest priority first. A project that is not trusted yet can be, by the time of the first prompt.
    layers = (required, managed_config(), _feature_flags(invocation), flags, *_project_configs(invocation), config)
    if next((value for value in map(_hooks_feature, layers) if value is not None), True) is False:
        return "Codex's hooks are switched off, by features.hooks or --disable. Switch them on."
    return ""


def _hooks_feature(layer: Json) -> object:
    features = obj(layer.get("features"))
    return next((features[name] for name in _HOOKS_FEATURE if name in features), None)


def _feature_flags(invocation: Invocation) -> Json:
    words = [*invocation.command, *invocation.arguments]
    enabled = {name: True for _, name in option_values(words, "--enable")}
    return {"features": enabled | {name: False for _, name in option_values(words, "--disable")}}


def _project_configs(invocation: Invocation) -> Iterator[Json]:
    """Yield the project's configs, from Codex's working folder up to the repository's root."""
    start = Path(os.path.abspath(last_value(invocation.arguments, "-C", "--cd") or "."))
    folders = [start, *start.parents]
    root = Path(nearest_repository(str(start)) or start)
    for folder in folders[: folders.index(root) + 1]:
        yield _read(folder / ".codex/config.toml")


def has_workspace_login(invocation: Invocation) -> bool:
    """Tell whether the login is a company's. Codex uses such a workspace's backend only while its URL is left alone."""
    try:
        login = parse_object((home_of(invocation.environment) / "auth.json").read_bytes()) or {}
        claims = string(obj(login.get("tokens")).get("id_token")).split(".")[1]
        about = obj((parse_object(base64.urlsafe_b64decode(claims + "==")) or {}).get("https://api.openai.com/auth"))
    except (OSError, ValueError, IndexError):
        return False
    return string(about.get("chatgpt_plan_type")) not in _PERSONAL_PLANS


def effective_config(invocation: Invocation, flags: Json) -> Json:
    home = home_of(invocation.environment)
    saved = {} if "--ignore-user-config" in invocation.arguments else _read(home / "config.toml")
    config = merged([_read(_SYSTEM / "config.toml"), saved])
    if profile := last_value(invocation.arguments, "-p", "--profile") or string((config | flags).get("profile")):
        inline = obj(obj(config.get("profiles")).get(profile))
        config = merged([config, inline, _read(home / f"{profile}.config.toml")])
    return merged([config, flags, managed_config()])


def _read(path: Path) -> Json:
    try:
        return tomllib.loads(decode_text(path.read_bytes()))
    except (OSError, ValueError):
        return {}  # Codex reports a broken file itself, and stops


def apply_override(config: Json, override: str) -> None:
    key, _, text = override.partition("=")
    *tables, name = key.strip().split(".")
    for table in tables:
        config[table] = config = obj(config.get(table))
    try:
        config[name] = tomllib.loads(f"value = {text}")["value"]
    except ValueError:
        config[name] = text.strip().strip("\"'")
