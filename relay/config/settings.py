"""The settings in force, once every source has been merged."""

from collections.abc import Callable
from pathlib import Path

from relay.model.destination import Destination
from relay.net.outbound import BASE_URL, Upstream
from relay.spec.policy import NO_POLICY, Policy
from relay.util.jsonio import Json
from relay.util.structs import Struct

PriceTable = dict[str, dict[str, float]]  # dollars a million tokens, by model and kind of token
MIB = 1 << 20
DEFAULT_BIND = "127.0.0.1:4040"


class Limits(Struct, frozen=True):
    max_hook_payload_bytes: int = 20 * MIB
    max_passthrough_body_bytes: int = 100 * MIB
    max_decompressed_bytes: int = 100 * MIB
    max_recorded_response_bytes: int = 32 * MIB
    max_nesting: int = 100
    max_queue_bytes: int = 256 * MIB
    idle_session_seconds: int = 600
    connect_timeout_seconds: int = 30


class Privacy(Struct, frozen=True):
    mask: bool = True
    patterns: tuple[str, ...] = ()
    metadata_only: bool = False

    def joined(self, other: "Privacy") -> "Privacy":
        """Return the privacy that hides all that either does."""
        patterns = tuple(dict.fromkeys(self.patterns + other.patterns))
        return Privacy(self.mask or other.mask, patterns, self.metadata_only or other.metadata_only)


class Settings(Struct, frozen=True):
    upstream: Upstream = Upstream()
    limits: Limits = Limits()
    privacy: Privacy = Privacy()
    privacy_for: Callable[[str], Privacy] = lambda _: Privacy(mask=False)  # what a run in any folder would have
    policy: Policy = NO_POLICY  # of a wrapped run
    daemon_policy: Policy = NO_POLICY
    allowed_hosts: tuple[str, ...] = ()
    route: str = BASE_URL
    record_hosts: tuple[str, ...] = ()
    follows_logs: bool = True  # once `relay import` has been run
    agents: dict[str, Json] = {}  # by recorded name
    prices: PriceTable = {}  # for sessions in the current folder
    prices_for: Callable[[str], PriceTable] = lambda _: {}  # sessions in any folder
    destinations: tuple[Destination, ...] = ()
    export_options: Json = {}  # those of every format, whether or not its exporter is on
    files: tuple[Path, ...] = ()
    origins: dict[str, str] = {}
    warnings: tuple[str, ...] = ()
    untrusted: tuple[str, ...] = ()  # project settings that were left out
