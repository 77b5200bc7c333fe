"""Defines the spec of a wire API, and of the provider whose upstream serves it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING

from relay.net.addresses import join
from relay.spec.kept import Kept
from relay.util.jsonio import Json

if TYPE_CHECKING:
    from relay.spec.codec import Codec


class Provider(ABC):
    """One upstream. Its name gives it a config key, a flag and a variable."""

    name: str
    default_url: str
    calls: str  # which calls go there, for help texts
    client_variable: str  # from which its SDKs take their base URL
    hosts: tuple[str, ...] = ()  # its own, as opposed to those of others who speak its APIs
    other_hosts: tuple[str, ...] = ()  # well-known ones that speak its APIs, as patterns
    rival_variables: tuple[str, ...] = ()  # which tell some of its clients of another place
    credential_headers: tuple[str, ...] = ()
    path_prefix = ""  # a path that starts with this is its own, and is sent on without it
    shares_traffic = False  # its paths went to other upstreams before it had one, and do unless the user names it

    @property
    def key(self) -> str:
        return f"{self.name}_base_url"

    @property
    def flag(self) -> str:
        return f"--{self.name}-base-url"

    @abstractmethod
    def error_body(self, status: int, message: str) -> Json:
        """Return an error in the shape that this provider's clients read, so that the agent shows the cause."""

    def owns_path(self, path: str) -> bool:
        """Tell whether a path that is no model call belongs to this provider."""
        return False

    def issued_key(self, headers: Mapping[str, str]) -> bool:
        return False

    def is_asked(self, path: str, headers: Mapping[str, str]) -> bool:
        """Tell whether a request for a path that nobody owns looks as if it came from this provider's clients."""
        return False

    def needs_no_key(self, url: str, headers: Mapping[str, str]) -> bool:
        """Tell whether this provider's own SDKs send such a request without a key."""
        return False

    def base_for(self, base: str, headers: Mapping[str, str]) -> str:
        return base

    def url_for(self, base: str, target: str) -> str:
        return join(base, target)

    def client_url(self, gateway_url: str, upstream: str | None, own: str | None) -> str:
        """Return the base URL to give a client, so that its requests end up at the very paths that `own` gave them.

        Empty if the client is to be left alone.
        """
        return gateway_url


class ApiSpec(ABC):
    """Describes one wire API. Its three patterns match a path's ending, under any prefix."""

    name: str  # as captures record it
    provider: Provider | None = None  # None if it has no upstream of its own
    paths: tuple[str, ...] = ()  # whole paths, which go to that upstream
    call_ending = ""
    fetch_ending = ""  # of a request for the result of an earlier call
    free_ending = ""  # of a POST that is known to cost nothing
    hosts: tuple[str, ...] = ()  # that serve it, if it has no provider; as patterns
    host_variables: tuple[str, ...] = ()  # from which their SDKs take another
    kept = Kept()

    def is_call(self, path: str) -> bool:
        return path in self.paths or _ends_with(path, self.call_ending)

    def is_fetch(self, path: str) -> bool:
        return _ends_with(path, self.fetch_ending)

    def is_free(self, path: str) -> bool:
        return _ends_with(path, self.free_ending)

    @abstractmethod
    def codec(self) -> "Codec": ...


def _ends_with(path: str, pattern: str) -> bool:
    return bool(pattern) and re.search(f"(?:{pattern})$", path) is not None
