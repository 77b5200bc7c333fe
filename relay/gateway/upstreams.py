"""Decides which provider a request is for, and at what URL. Only on the proxy route does a request name its host."""

import functools
import os
import re
import socket
from collections.abc import Callable, Collection, Mapping, Sequence
from urllib.parse import parse_qs, urljoin

from relay.apis.urls import place_of
from relay.apis.vendors import PROVIDERS, Vendor, is_named_in, is_served_by_others, issuer_of, owner_of_variable
from relay.net.addresses import host_and_port, host_of, is_loopback, loopback_port, path_of, without_credentials
from relay.net.outbound import Upstream
from relay.spec.api import Provider
from relay.spec.launch import ClientCheck
from relay.spec.registry import Registry
from relay.util.errors import RelayError
from relay.util.jsonio import parse_object
from relay.util.structs import Struct

_KEY_HEADER = re.compile(r"(?!proxy-)(?:.*-)?(?:api-?key|auth|authorization)", re.IGNORECASE)
_KEY_AS_PROTOCOL = re.compile(r"api-key\.([^\s,]+)")  # A browser's WebSocket can send no header.
_MODEL_FIELD = re.compile(rb'"model"\s{0,64}:\s{0,64}"([^"]{1,256})"')
_LONGEST_KEY = 8192

_NEVER_BILLED = re.compile(r"/(?:oauth2?|token|login|telemetry|analytics(?:-events)?)(?:/|$)")
_LONGEST_ENDING = 2500  # Bedrock's ids of models run to 2,048


class Route(Struct, frozen=True):
    provider: Provider
    base: str
    url: str
    api: str  # empty unless the request is a model call, or fetches the result of one
    is_fetch: bool = False
    may_be_billed: bool = False  # though no API reads it
    keeps_host: bool = False  # the client named this very host, and may have signed its header
    serves_models: bool = True
    is_recorded_elsewhere: bool = False  # it comes from another relay, which records to our store


class KeyCheck:
    """Keeps a key and its prompt from an upstream that their program did not mean.

    relay's base URL replaces any default in a program's code, and any URL in the `.env` of an agent's tool. So where
    nobody named the upstream for this run, only the request itself can show that it is meant to go there.
    """

    def __init__(self, environment: Mapping[str, str], dotenvs: Sequence[Mapping[str, str]] = ()) -> None:
        """`dotenvs` are the variables of each file that the program, or a tool of its own, may read."""
        self._environment = environment
        self._dotenvs = dotenvs
        self._doubt = functools.lru_cache(maxsize=64)(self._find_doubt)

    def refusal(self, route: Route, headers: Mapping[str, str], body: bytes, *, is_agents_own: bool) -> str:
        """Return why the request may not go where its route leads, or nothing if it may."""
        provider, base, keys = route.provider, route.base, keys_in(route.url, headers)
        if provider.name not in PROVIDERS:
            return ""
        if not keys and (not body or provider.needs_no_key(route.url, headers)):
            return ""
        # relay knows where the agent's calls go, but a tool may start another copy of it, with a .env of its own.
        if is_agents_own and not self._is_for_another_url(provider, base, keys):
            return ""
        # Parsing a long history costs far more than searching it, and is needed only if some candidate is doubtful.
        in_path = place_of(route.url).model
        candidates = {in_path} if in_path else {each.decode(errors="replace") for each in _MODEL_FIELD.findall(body)}
        if not any(self._doubt(provider, base, keys, model) for model in candidates or [""]):
            return ""
        model = in_path or (parse_object(body) or {}).get("model")
        if not (doubt := self._doubt(provider, base, keys, model[:256] if isinstance(model, str) else "")):
            return ""
        return (
            f"this request was not sent to relay's {provider.name} upstream, since {doubt}. To let it go where its "
            f"program means, pass --route proxy. Or name its upstream with {provider.flag}."
        )

    def _find_doubt(self, provider: Provider, base: str, keys: tuple[str, ...], model: str) -> str:
        if self._is_for_another_url(provider, base, keys):
            return f"its key is from a .env file that sets another {provider.client_variable}"
        own = PROVIDERS[provider.name]
        is_own_host = host_of(base) in provider.hosts
        issuers = [self._issuer(key, model, base) for key in keys]
        for issuer in issuers:
            if issuer and issuer != own and not is_named_in(issuer, base):
                return f"its key is {issuer.title}'s"
        if is_own_host and not (issuers and all(issuers)):
            return f"its key is not one of {own.title}'s" if keys else "it has no key"
        # A gateway with keys of its own may serve any model.
        if own in issuers and is_served_by_others(own, model):
            return f"its model is not one of {own.title}'s"
        return ""

    def _is_for_another_url(self, provider: Provider, base: str, keys: tuple[str, ...]) -> bool:
        """Tell whether a key is only from files that name another upstream."""
        for key in keys:
            urls = [values.get(provider.client_variable, base) for values in self._dotenvs if key in values.values()]
            if urls and key not in self._environment.values() and host_and_port(base) not in map(host_and_port, urls):
                return True
        return False

    def _issuer(self, key: str, model: str, base: str) -> Vendor | None:
        if issuer := issuer_of(key):
            return issuer
        sources = (self._environment, *self._dotenvs)
        owners = [owner_of_variable(name) for values in sources for name, value in values.items() if value == key]
        if owners:  # a gateway's own key may have any shape, so the user's name for it counts for more
            return owners[0] if all(owners) else None
        return issuer_of(key, model, base)


def keys_in(url: str, headers: Mapping[str, str]) -> tuple[str, ...]:
    keys = [value.split()[-1] for name, value in headers.items() if _KEY_HEADER.fullmatch(name) and value.strip()]
    keys += _KEY_AS_PROTOCOL.findall(headers.get("sec-websocket-protocol", ""))
    if "key=" in url:
        keys += parse_qs(url.partition("?")[2]).get("key", ())
    return tuple(key[:_LONGEST_KEY] for key in keys)


class Upstreams:
    """Owns each provider's base URL."""

    def __init__(
        self, registry: Registry, upstream: Upstream, only: str = "", relay_ports: Collection[int] = ()
    ) -> None:
        """`only` is the provider of a wrapped agent that speaks to no other. `relay_ports` record to our store."""
        self.registry = registry
        self._apis = registry.apis
        self._providers = providers = registry.providers
        self._configured = [each for each in providers if each.name in upstream.base_urls]
        self._claimants = [
            each for each in providers if each in self._configured or not (each.shares_traffic and self._configured)
        ]
        self._kind_of = functools.lru_cache(maxsize=64)(self._find_kind)
        self._only = next((each for each in providers if each.name == only), None)
        self.bases = {each.name: upstream.base_urls.get(each.name, each.default_url) for each in providers}
        self.flagged: list[Provider] = []
        self.keys = KeyCheck(os.environ)
        self.own_client: str | tuple[str, ...] | None = None  # how the wrapped agent's User-Agent begins
        self.client_checks: Mapping[str, ClientCheck] = {}
        self._named = upstream.named
        self.relay_ports = relay_ports
        self.relays = {base for base in self.bases.values() if loopback_port(base) in relay_ports}
        # On the proxy route, a request's own origin is its base.
        self.relays |= {f"http://{host}:{port}" for port in relay_ports for host in ("127.0.0.1", "localhost")}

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

    def route(self, method: str, target: str, headers: Mapping[str, str]) -> Route:
        named = _first(self._providers, lambda each: each.path_prefix and target.startswith(f"{each.path_prefix}/"))
        if named:
            target = target.removeprefix(named.path_prefix)
        provider = self._only or named or self._provider(path_of(target), headers)
        base = provider.base_for(self.bases[provider.name], headers)
        return Route(provider, base, provider.url_for(base, target), *self._kind(method, target))

    def refusal(self, route: Route, headers: Mapping[str, str], body: bytes) -> str:
        """Return why the request may not go where its route leads, or nothing."""
        if route.keeps_host or route.provider.name in self._named:
            return ""
        is_agents_own = self.own_client is not None and headers.get("user-agent", "").startswith(self.own_client)
        return self.keys.refusal(route, headers, body, is_agents_own=is_agents_own)

    def route_at(self, origin: str, method: str, target: str, headers: Mapping[str, str]) -> Route:
        """Route a request that came by proxy to where its client sent it, unless a flag replaced that upstream."""
        for provider in self.flagged:
            if f"{provider.default_url}/".startswith(f"{origin}/"):
                base = self.bases[provider.name]
                return Route(provider, base, provider.url_for(base, target), *self._kind(method, target))
        provider = self._provider(path_of(target), headers)
        return Route(provider, origin, origin + target, *self._kind(method, target), keeps_host=True)

    def falls_back(self, headers: Mapping[str, str]) -> bool:
        """Tell whether the client that asks for a WebSocket is known to take a 426, and use HTTP at once."""
        return any(agent.falls_back_from_websockets(headers) for agent in self.registry.agents)

    def way_back(self, route: Route, method: str, location: str, headers: Mapping[str, str]) -> str | None:
        """Return the target at the gateway that leads to where a redirect points, if there is one."""
        wanted = urljoin(route.url, location)
        rest = wanted.removeprefix(route.base.partition("?")[0].rstrip("/"))
        targets = (prefix + rest for prefix in ("", "/v1", route.provider.path_prefix) if rest.startswith("/"))
        return next((each for each in targets if self.route(method, each, headers).url == wanted), None)

    def _kind(self, method: str, target: str) -> tuple[str, bool, bool]:
        return self._kind_of(method, path_of(target)[-_LONGEST_ENDING:])

    def _find_kind(self, method: str, path: str) -> tuple[str, bool, bool]:
        """Return a route's `api`, `is_fetch` and `may_be_billed`."""
        callers = (api for api in self._apis if api.is_call(path) and not api.is_free(path))
        if method == "POST" and (called := next(callers, None)):
            return called.name, False, False
        if method in ("GET", "POST") and (fetched := next((api for api in self._apis if api.is_fetch(path)), None)):
            return fetched.name, True, False
        is_free = _NEVER_BILLED.search(path) or any(api.is_free(path) for api in self._apis)
        return "", False, method == "POST" and not is_free

    def _provider(self, path: str, headers: Mapping[str, str]) -> Provider:
        owner = next((api.provider for api in self._apis if path in api.paths), None)
        owner = owner or _first(self._claimants, lambda each: each.owns_path(path))
        issuer = _first(self._claimants, lambda each: each.issued_key(headers))
        if owner and owner in self._configured:
            return owner
        if claimant := issuer or owner or _first(self._claimants, lambda each: each.is_asked(path, headers)):
            return claimant
        # A probe carries the caller's key, so it goes to an upstream that the user has named.
        return _first(self._configured, lambda each: not each.shares_traffic) or self._providers[0]


def _first(providers: list[Provider], fits: Callable[[Provider], object]) -> Provider | None:
    return next(filter(fits, providers), None)


def _is_own(host: str, own_host: str) -> bool:
    try:
        addresses = {str(info[4][0]) for info in socket.getaddrinfo(host, None)}
    except OSError:
        return False
    if own_host in ("0.0.0.0", "::"):
        return host == socket.gethostname() or any(is_loopback(each) or each == own_host for each in addresses)
    return own_host in addresses or (is_loopback(own_host) and "0.0.0.0" in addresses)
