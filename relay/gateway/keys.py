"""Keeps a key and its prompt from an upstream that their program did not mean.

relay's base URL replaces any default in a program's code, and any URL in the `.env` of an agent's tool. So where nobody
named the upstream for this run, only the request itself can show that it is meant to go there.
"""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import parse_qs

from relay.apis.urls import place_of
from relay.apis.vendors import PROVIDERS, Vendor, is_named_in, is_served_by_others, issuer_of, owner_of_variable
from relay.net.addresses import host_and_port
from relay.spec.api import Provider
from relay.util.jsonio import parse_object

_KEY_HEADER = re.compile(r"(?!proxy-)(?:.*-)?(?:api-?key|auth|authorization)", re.IGNORECASE)
_MODEL_FIELD = re.compile(rb'"model"\s{0,64}:\s{0,64}"([^"]{1,256})"')
_LONGEST_KEY = 8192


class KeyCheck:
    """Owns what the run's variables say of each key."""

    def __init__(self, environment: Mapping[str, str], dotenvs: Sequence[Mapping[str, str]] = ()) -> None:
        """`dotenvs` are the variables of each file that the program, or a tool of its own, may read."""
        self._environment = environment
        self._dotenvs = dotenvs
        self._doubt = functools.lru_cache(maxsize=64)(self._find_doubt)

    def refusal(self, provider: Provider, base: str, url: str, headers: Mapping[str, str], body: bytes) -> str:
        """Return why the request may not go to `base`, or nothing if it may."""
        if provider.name not in PROVIDERS:
            return ""
        keys = tuple(_keys_in(url, headers))
        if not keys and (not body or provider.needs_no_key(url, headers)):
            return ""
        # Parsing a long history costs far more than searching it, and is needed only if some candidate is doubtful.
        in_path = place_of(url).model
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

    def is_for_another_url(self, provider: Provider, base: str, url: str, headers: Mapping[str, str]) -> bool:
        """Tell whether the request's key is from a file that names another upstream."""
        return any(self._is_for_another_url(provider, base, key) for key in _keys_in(url, headers))

    def _find_doubt(self, provider: Provider, base: str, keys: tuple[str, ...], model: str) -> str:
        if any(self._is_for_another_url(provider, base, key) for key in keys):
            return f"its key is from a .env file that sets another {provider.client_variable}"
        own = PROVIDERS[provider.name]
        host, _ = host_and_port(base) or ("", 0)
        is_own_host = host in provider.hosts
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

    def _is_for_another_url(self, provider: Provider, base: str, key: str) -> bool:
        if key in self._environment.values():
            return False
        urls = [values.get(provider.client_variable, base) for values in self._dotenvs if key in values.values()]
        return bool(urls) and host_and_port(base) not in map(host_and_port, urls)

    def _issuer(self, key: str, model: str, base: str) -> Vendor | None:
        if issuer := issuer_of(key):
            return issuer
        sources = (self._environment, *self._dotenvs)
        owners = [owner_of_variable(name) for values in sources for name, value in values.items() if value == key]
        if owners:  # a gateway's own key may have any shape, so the user's name for it counts for more
            return owners[0] if all(owners) else None
        return issuer_of(key, model, base)


def _keys_in(url: str, headers: Mapping[str, str]) -> Iterator[str]:
    for name, value in headers.items():
        if _KEY_HEADER.fullmatch(name) and (words := value.split()):
            yield words[-1][:_LONGEST_KEY]
    if "key=" in url:
        yield from parse_qs(url.partition("?")[2]).get("key", ())
