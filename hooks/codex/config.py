"""Finds Codex's settings as it does. Checked against Codex 0.177.3."""

import base64
import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path

from relay.hooks.codex.places import home_of
from relay.hooks.common.settings import last_value, merged, option_values, read_dotenv, read_settings, value_at
from relay.masking.known_secrets import credentials_in
from relay.spec.launch import Invocation
from relay.util.git import nearest_repository
from relay.util.jsonio import Json, obj, parse_object, string

_SYSTEM = Path("/etc/codex")
_HOOKS_FEATURE = ("hooks", "codex_hooks")  # the second is its former name
_PERSONAL_PLANS = ("", "free", "go", "plus", "pro", "prolite", "team")


def credentials_of(home: Path, environment: Mapping[str, str]) -> list[str]:
    """Return the credentials of Codex's login, its `.env` and every provider that it is set up for."""
    dotenv = read_dotenv(home / ".env")
    variables = {**environment, **dotenv}
    found = credentials_in(dotenv)
    for provider in map(obj, obj(_read(home / "config.toml").get("model_providers")).values()):
        found += [variables.get(string(provider.get("env_key")), ""), string(provider.get("experimental_bearer_token"))]
    return [*found, string(read_settings(home / "auth.json").get("OPENAI_API_KEY"))]


class CodexConfig:
    """Holds what one launch of Codex would read."""

    def __init__(self, invocation: Invocation) -> None:
        self._arguments = arguments = invocation.arguments
        self._home = home = home_of(invocation.environment)
        self._feature_flags: Json = {}
        for option, is_on in (("--enable", True), ("--disable", False)):
            self._feature_flags |= {name: is_on for _, name in option_values([*invocation.command, *arguments], option)}
        self.overrides: Json = {}
        for words in (invocation.command, arguments):
            for _, override in option_values(words, "-c", "--config"):
                _apply_override(self.overrides, override)
        self.managed = _read(_SYSTEM / "managed_config.toml")  # it beats even the command line
        saved = {} if "--ignore-user-config" in arguments else _read(home / "config.toml")
        files = merged([_read(_SYSTEM / "config.toml"), saved])
        if profile := last_value(arguments, "-p", "--profile") or string((files | self.overrides).get("profile")):
            files = merged([files, obj(value_at(files, "profiles", profile)), _read(home / f"{profile}.config.toml")])
        self.settings = merged([files, self.overrides, self.managed])
        dotenv = read_dotenv(home / ".env")  # it beats the environment
        self.dotenv = {name: value for name, value in dotenv.items() if not name.upper().startswith("CODEX_")}

    def text(self, *keys: str) -> str:
        return string(value_at(self.settings, *keys))

    def obstacle_to_hooks(self) -> str:
        """Return why Codex will not run relay's hooks and the next step, or "" if it will."""
        path = _SYSTEM / "requirements.toml"
        required = _read(path)
        if required.get("allow_managed_hooks_only") or _has_hooks_off(required):
            return f"{path} keeps Codex from running relay's hooks. Ask your administrator to allow hooks."
        if self.settings.get("allow_managed_hooks_only"):
            return "Codex's allow_managed_hooks_only keeps it from running relay's hooks. Remove that setting."
        if any(option_values(self._arguments, "--remote")):
            return "With --remote, another Codex runs the tools. Launch that one under relay."
        # A project that is not trusted yet can be, by the time of the first prompt.
        flags = {"features": self._feature_flags}
        if _has_hooks_off(required, self.managed, flags, self.overrides, *self._project_configs(), self.settings):
            return "Codex's hooks are switched off, by features.hooks or --disable. Switch them on."
        return ""

    def _project_configs(self) -> Iterator[Json]:
        """Yield the project's configs, from Codex's working folder up to the repository's root."""
        start = Path(os.path.abspath(last_value(self._arguments, "-C", "--cd") or "."))
        root = nearest_repository(str(start)) or start
        return (_read(each / ".codex/config.toml") for each in (start, *start.parents) if each.is_relative_to(root))

    def has_workspace_login(self) -> bool:
        """Tell whether the login is a company's. Codex uses that company's backend only if its URL is left alone."""
        token = string(value_at(read_settings(self._home / "auth.json"), "tokens", "id_token"))
        try:
            claims = parse_object(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        except (ValueError, IndexError):
            return False
        return string(value_at(claims, "https://api.openai.com/auth", "chatgpt_plan_type")) not in _PERSONAL_PLANS


def _has_hooks_off(*layers: Json) -> bool:
    """Tell whether the first layer that sets the hooks feature switches it off."""
    values = (value_at(layer, "features", name) for layer in layers for name in _HOOKS_FEATURE)
    return next((value for value in values if value is not None), True) is False


def _read(path: Path) -> Json:
    return read_settings(path, tomllib.loads)


def _apply_override(config: Json, override: str) -> None:
    key, _, text = override.partition("=")
    *tables, name = key.strip().split(".")
    for table in tables:
        config[table] = config = obj(config.get(table))
    try:
        config[name] = tomllib.loads(f"value = {text}")["value"]
    except ValueError:
        config[name] = text.strip().strip("\"'")
