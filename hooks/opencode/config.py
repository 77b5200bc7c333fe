"""Reads OpenCode's config and providers, as far as local files tell them. Checked against OpenCode 1.19.5."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from relay.apis.providers import ANTHROPIC, GEMINI, OPENAI
from relay.hooks.common.settings import last_value, merged, parse_jsonc, read_jsonc, value_at
from relay.spec.api import Provider
from relay.util.git import nearest_repository
from relay.util.jsonio import Json, obj, objects, string

INLINE_CONFIG = "OPENCODE_CONFIG_CONTENT"
_MANAGED = Path("/Library/Application Support/opencode" if sys.platform == "darwin" else "/etc/opencode")
_NAMES = ("opencode.json", "opencode.jsonc")
_PLUGIN_PACKAGE = "@opencode-ai/plugin"
_VARIABLE = re.compile(r"\{env:([^}]+)\}|\$\{([^}]+)\}")
_COMPATIBLE = "@ai-sdk/openai-compatible"
VENDORS = ("anthropic", "openai", "google")


class Dialect(NamedTuple):
    """Says how OpenCode speaks to one of relay's providers."""

    provider: Provider
    version: str  # which OpenCode's base URLs include
    endings: tuple[str, ...]  # of its calls' URLs; one that ends in a slash goes on with the model
    variable: str = ""  # that its SDK falls back on

    @property
    def default_url(self) -> str:
        return self.provider.default_url.removesuffix(self.version) + self.version


class Endpoint(NamedTuple):
    name: str  # OpenCode's id of the provider
    dialect: Dialect
    url: str  # empty for the vendor's own
    is_configured: bool  # and so deaf to the variable


_MESSAGES = Dialect(ANTHROPIC, "/v1", ("/messages",), ANTHROPIC.client_variable)
_OPENAI = Dialect(OPENAI, "/v1", ("/responses", "/chat/completions"), OPENAI.client_variable)
_GEMINI = Dialect(GEMINI, "/v1beta", ("/models/",))
_BY_PACKAGE = {
    "@ai-sdk/anthropic": _MESSAGES,
    "@ai-sdk/openai": _OPENAI,
    "@ai-sdk/google": _GEMINI,
    _COMPATIBLE: _OPENAI,
    "@openrouter/ai-sdk-provider": _OPENAI,
}


class Config:
    """Holds what one launch of OpenCode would read. An organisation's remote config may still override it."""

    def __init__(self, environment: Mapping[str, str], arguments: Sequence[str]) -> None:
        self.environment = environment
        self.inline = parse_jsonc(environment.get(INLINE_CONFIG) or "{}")  # None if it cannot be read
        own = self._own_folder("CONFIG", ".config")
        project = [] if self.is_on("OPENCODE_DISABLE_PROJECT_CONFIG") else _project_folders(arguments)
        dotted = (folder / ".opencode" for folder in (*project, Path.home()))
        others = [*filter(os.path.isdir, dotted), *self._path_in("OPENCODE_CONFIG_DIR")]
        self._package_folders = [own, *others]

        files = [own / name for name in ("config.json", *_NAMES)]
        files += self._path_in("OPENCODE_CONFIG")
        files += [folder / name for folder in (*reversed(project), *others) for name in _NAMES]
        managed = [read_jsonc(_MANAGED / name) for name in _NAMES]
        self.settings = merged([*map(read_jsonc, files), self.inline or {}, *managed])
        self.provider, self.model = self._starting_model(arguments)

    def is_on(self, variable: str) -> bool:
        return self.environment.get(variable, "").lower() in ("1", "true")

    def _starting_model(self, arguments: Sequence[str]) -> tuple[str, str]:
        """Return the provider and the model that OpenCode will start with. Both are empty if it has yet to pick."""
        if named := last_value(arguments, "--model", "-m") or self.expanded(self.settings.get("model")):
            provider, _, model = named.partition("/")
            return provider, model
        recent = objects(read_jsonc(self._own_folder("STATE", ".local/state") / "model.json").get("recent"))
        latest = recent[0] if recent else {}
        return string(latest.get("providerID")), string(latest.get("modelID"))

    @cached_property
    def catalogue(self) -> Json:
        return read_jsonc(self._own_folder("CACHE", ".cache") / "models.json")

    def has_login(self, provider: str) -> bool:
        """Tell whether a provider has a login and not a key. Calls made with one may go to another host."""
        saved = read_jsonc(self._own_folder("DATA", ".local/share") / "auth.json")
        logins = parse_jsonc(self.environment.get("OPENCODE_AUTH_CONTENT", "")) or saved
        return string(value_at(logins, provider, "type")) == "oauth"

    def expanded(self, value: object) -> str:
        return _VARIABLE.sub(lambda found: self.environment.get(found[1] or found[2], ""), string(value))

    def endpoint_of(self, name: str, model: str = "") -> Endpoint | None:
        """Return where a provider is, or None if we cannot tell its API or address."""
        is_vendor = name in VENDORS
        package = self._described(name, model, "npm") or (f"@ai-sdk/{name}" if is_vendor else _COMPATIBLE)
        dialect, url = _BY_PACKAGE.get(package), self._url_of(name, model)
        if dialect is None or not (url or is_vendor):
            return None
        if url:
            return Endpoint(name, dialect, url, is_configured=True)
        url = self.environment.get(dialect.variable, "").rstrip("/")
        if url == ANTHROPIC.default_url:  # the one URL to which its SDK adds the version
            url = dialect.default_url
        return Endpoint(name, dialect, url, is_configured=False)

    def named_urls(self) -> list[str]:
        return [*map(self._url_of, obj(self.settings.get("provider"))), self._url_of(self.provider, self.model)]

    def _url_of(self, name: str, model: str = "") -> str:
        own = self.expanded(value_at(self.settings, "provider", name, "options", "baseURL"))
        return (own or self._described(name, model, "api")).rstrip("/")

    def _described(self, name: str, model: str, key: str) -> str:
        """Return a field of a model's provider, from the config or else from OpenCode's catalogue."""
        listed = {} if name in VENDORS else self.catalogue.get(name)
        for provider in (value_at(self.settings, "provider", name), listed):
            if value := string(value_at(provider, "models", model, "provider", key) or value_at(provider, key)):
                return self.expanded(value)
        return ""

    def folder_awaiting_packages(self) -> Path | None:
        """Return a folder in which any plugin would make OpenCode wait for npm, for over half a minute if offline."""
        if self.settings.get("plugin"):  # it waits anyway
            return None
        return next(filter(_lacks_packages, self._package_folders), None)

    def _own_folder(self, kind: str, usual: str) -> Path:
        return Path(self.environment.get(f"XDG_{kind}_HOME") or Path.home() / usual) / "opencode"

    def _path_in(self, variable: str) -> list[Path]:
        return [Path(self.environment[variable])] if self.environment.get(variable) else []


def _project_folders(arguments: Sequence[str]) -> list[Path]:
    """List the folders from where OpenCode works up to the repository's root."""
    given = last_value(arguments, "--dir") or next(filter(os.path.isdir, arguments[:1]), ".")
    start = Path(os.path.abspath(given))
    root = nearest_repository(str(start)) or start.anchor
    return [folder for folder in (start, *start.parents) if folder.is_relative_to(root)]


def _lacks_packages(folder: Path) -> bool:
    if os.path.exists(folder) and not os.access(folder, os.W_OK):
        return False
    locked = obj(value_at(read_jsonc(folder / "package-lock.json"), "packages", "", "dependencies"))
    return not (os.path.isdir(folder / "node_modules") and _PLUGIN_PACKAGE in locked)
