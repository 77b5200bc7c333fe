"""The settings in force, once every source has been merged."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from relay.config.policy import NO_POLICY, Policy
from relay.net.addresses import without_credentials
from relay.net.outbound import Network
from relay.util.jsonio import Json, present

MIB = 1 << 20
DEFAULT_BIND = "127.0.0.1:4040"
BASE_URL, PROXY, OFF = ROUTES = ("base-url", "proxy", "off")  # how an agent's traffic comes to the gateway


@dataclass(frozen=True)
class Limits:
    max_hook_payload_bytes: int = 20 * MIB
    max_passthrough_body_bytes: int = 100 * MIB
    max_decompressed_bytes: int = 100 * MIB
    max_recorded_response_bytes: int = 32 * MIB
    max_nesting: int = 100
    max_queue_bytes: int = 256 * MIB
    idle_session_seconds: int = 600
    connect_timeout_seconds: int = 30


@dataclass(frozen=True)
class Privacy:
    mask: bool = True
    patterns: tuple[str, ...] = ()
    metadata_only: bool = False


@dataclass(frozen=True)
class Upstream:
    base_urls: Mapping[str, str] = field(default_factory=dict)  # by provider; one that is absent has its own host
    ca_file: str | None = None
    network: Network = field(default_factory=Network, compare=False)
    named: frozenset[str] = frozenset()  # the providers whose URL a flag, a variable or the agent's own config gave

    def with_base(self, provider: str, url: str | None) -> "Upstream":
        """Name a provider's upstream for this run."""
        if not url:
            return self
        return replace(self, base_urls={**self.base_urls, provider: url}, named=self.named | {provider})


@dataclass(frozen=True)
class Destination:
    """Where one exporter writes. `options` are stored, so that a later run can finish the job; `secrets` are not."""

    kind: str
    where: str
    options: Json = field(default_factory=dict)
    secrets: Json = field(default_factory=dict)

    @staticmethod
    def at_url(kind: str, url: str, options: Json, headers: dict[str, str]) -> "Destination":
        where = without_credentials(url)
        return Destination(kind, where, options, present({"headers": headers, "url": url if url != where else None}))

    @property
    def key(self) -> str:
        return f"{self.kind} {self.where}"

    @property
    def url(self) -> str:
        """With the login and query that `where` leaves out."""
        return str(self.secrets.get("url", self.where))

    def inherited(self) -> "Destination":
        """The same, as another run has begun to fill it: it must not be emptied."""
        return replace(self, options=self.options | {"inherited": True})

    def storable(self) -> Json:
        return {"kind": self.kind, "where": self.where, "options": self.options, "has_secrets": bool(self.secrets)}


@dataclass(frozen=True)
class Settings:
    upstream: Upstream = field(default_factory=Upstream)
    limits: Limits = Limits()
    privacy: Privacy = Privacy()
    policy: Policy = NO_POLICY  # of a wrapped run
    daemon_policy: Policy = NO_POLICY
    allowed_hosts: tuple[str, ...] = ()
    route: str = BASE_URL
    record_hosts: tuple[str, ...] = ()
    agents: dict[str, Json] = field(default_factory=dict)  # by recorded name
    prices: dict[str, dict[str, float]] = field(default_factory=dict)
    destinations: tuple[Destination, ...] = ()
    export_options: Json = field(default_factory=dict)  # those of every format, whether or not its exporter is on
    files: tuple[Path, ...] = ()
    origins: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    untrusted: tuple[str, ...] = ()  # project settings that were left out
