"""Which provider a request is for, and at what URL. Only the configuration names hosts; a request never does."""

import re
import socket
from collections.abc import Container, Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from relay.config.settings import Upstream
from relay.errors import RelayError
from relay.net import host_and_port, is_loopback, loopback_port, without_credentials

OPENAI = "https://api.openai.com/v1"
ANTHROPIC = "https://api.anthropic.com"
CHATGPT = "https://chatgpt.com/backend-api/codex"

MODEL_PATHS = {
    "/v1/messages": "messages",
    "/v1/chat/completions": "chat",
    "/chat/completions": "chat",
    "/v1/responses": "responses",
    "/responses": "responses",
}
_VERSION = re.compile(r"/v\d+(?:(?:alpha|beta)\d*)?(?=/|$)")
_V1 = re.compile(r"/v1(?=[/?]|$)")
# Clients that probe for a local server cut the version off their base URL first.
_SERVER_PROBE = re.compile(r"/(?:api/|(?:props|version|health|metrics)(?:$|\?))")
_ANTHROPIC_PREFIX = "/anthropic/"  # Hermes only sends Anthropic traffic to a loopback base URL that ends like this


@dataclass(frozen=True, slots=True)
class Route:
    provider: str  # "openai" or "anthropic"
    base: str
    url: str
    api: str  # empty unless the path is a model call's


def client_base(gateway_url: str, upstream: str | None, own: str | None) -> str:
    """The OpenAI base URL to give a client, so that its requests end up at the very paths that `own` gave them."""
    has_no_version = own and own == upstream and not _VERSION.search(urlsplit(own).path)
    return gateway_url if has_no_version else f"{gateway_url}/v1"


def join(provider: str, base: str, target: str) -> str:
    base, _, base_query = base.partition("?")
    base = base.rstrip("/")
    versions = list(_VERSION.finditer(base, base.index("//") + 2))
    ends_in_version = bool(versions) and versions[-1].end() == len(base)
    if _V1.match(target) and (ends_in_version or base == CHATGPT or (versions and provider == "openai")):
        target = target[3:]
    elif ends_in_version and _SERVER_PROBE.match(target):
        base = base[: versions[-1].start()]
    return base + target + (("&" if "?" in target else "?") + base_query if base_query else "")


class Upstreams:
    def __init__(self, upstream: Upstream, only: str = "", relay_ports: Container[int] = ()) -> None:
        """`only` is the provider of a wrapped agent that speaks to no other. `relay_ports` record to our store."""
        self._configured = {"openai": upstream.openai_base_url, "anthropic": upstream.anthropic_base_url}
        self._only = only
        self.bases = {
            "openai": upstream.openai_base_url or OPENAI,
            "anthropic": upstream.anthropic_base_url or ANTHROPIC,
        }
        self.relays = {base for base in self.bases.values() if loopback_port(base) in relay_ports}

    def refuse_loops(self, listener: socket.socket) -> None:
        own_host, own_port = listener.getsockname()[:2]
        for provider, base in self.bases.items():
            if (address := host_and_port(base)) is None:
                raise RelayError(
                    f"the {provider} base URL {without_credentials(base)} must start with http:// or https://."
                )
            host, port = address
            if port == own_port and _is_own(host, own_host):
                raise RelayError(
                    f"the {provider} upstream {without_credentials(base)} is this gateway itself, so calls would go "
                    f"round in a circle. Set --{provider}-base-url to the provider's own address."
                )

    def route(self, target: str, headers: Mapping[str, str]) -> Route:
        if prefixed := target.startswith(_ANTHROPIC_PREFIX):
            target = target[len(_ANTHROPIC_PREFIX) - 1 :]
        path = target.partition("?")[0].rstrip("/")
        provider = self._only or ("anthropic" if prefixed else self._provider(path, headers))
        base = self.bases[provider]
        if base == OPENAI and "chatgpt-account-id" in headers:  # a ChatGPT login is not meant for the API's host
            base = CHATGPT
        return Route(provider, base, join(provider, base, target), MODEL_PATHS.get(path, ""))

    def _provider(self, path: str, headers: Mapping[str, str]) -> str:
        has_anthropic_key = headers.get("authorization", "").startswith("Bearer sk-ant-")
        if path.startswith("/v1/messages") or (has_anthropic_key and not self._configured["openai"]):
            return "anthropic"
        if path in MODEL_PATHS:
            return "openai"
        if "anthropic-version" in headers or path == "/api/hello" or has_anthropic_key:
            return "anthropic"
        # A probe carries the caller's key, so it goes to the one upstream that the user has named.
        return "anthropic" if self._configured["anthropic"] and not self._configured["openai"] else "openai"


def _is_own(host: str, own_host: str) -> bool:
    try:
        addresses = {str(info[4][0]) for info in socket.getaddrinfo(host, None)}
    except OSError:
        return False
    if own_host in ("0.0.0.0", "::"):
        return host == socket.gethostname() or any(is_loopback(each) or each == own_host for each in addresses)
    return own_host in addresses or (is_loopback(own_host) and "0.0.0.0" in addresses)
