"""Where each of OpenCode's providers is, and which of relay's upstreams can stand for it."""

from typing import NamedTuple

from relay.apis.providers import ANTHROPIC, GEMINI, OPENAI
from relay.hooks.common.jsonc import value_at
from relay.hooks.opencode.config import Config
from relay.spec.api import Provider
from relay.util.jsonio import obj, string


class Dialect(NamedTuple):
    """How OpenCode speaks to one of relay's providers."""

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
_COMPATIBLE = "@ai-sdk/openai-compatible"
_BY_PACKAGE = {
    "@ai-sdk/anthropic": _MESSAGES,
    "@ai-sdk/openai": _OPENAI,
    "@ai-sdk/google": _GEMINI,
    _COMPATIBLE: _OPENAI,
    "@openrouter/ai-sdk-provider": _OPENAI,
}
VENDORS = ("anthropic", "openai", "google")


def endpoint_of(config: Config, name: str, model: str = "") -> Endpoint | None:
    """None for a provider whose API or address we cannot tell."""
    is_vendor = name in VENDORS
    package = _described(config, name, model, "npm") or (f"@ai-sdk/{name}" if is_vendor else _COMPATIBLE)
    dialect, url = _BY_PACKAGE.get(package), url_of(config, name, model)
    if dialect is None or not (url or is_vendor):
        return None
    if url:
        return Endpoint(name, dialect, url, is_configured=True)
    url = config.environment.get(dialect.variable, "").rstrip("/")
    if url == ANTHROPIC.default_url:  # the one URL to which its SDK adds the version
        url = dialect.default_url
    return Endpoint(name, dialect, url, is_configured=False)


def url_of(config: Config, name: str, model: str = "") -> str:
    own = config.expanded(value_at(config.settings, "provider", name, "options", "baseURL"))
    return (own or _described(config, name, model, "api")).rstrip("/")


def named_urls(config: Config) -> list[str]:
    urls = [url_of(config, name) for name in obj(config.settings.get("provider"))]
    return list(filter(None, [*urls, url_of(config, *config.model)]))


def _described(config: Config, name: str, model: str, key: str) -> str:
    own = obj(value_at(config.settings, "provider", name))
    listed = {} if name in VENDORS else obj(config.catalogue.get(name))
    for provider in (own, listed):
        if value := string(value_at(provider, "models", model, "provider", key) or provider.get(key)):
            return config.expanded(value)
    return ""
