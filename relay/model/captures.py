"""Captures hold what arrived and when, masked. They are the only data that cannot be rebuilt.

A field's name is its key in the store, so none may be renamed, and a new one needs a default.
"""

from collections.abc import Sequence
from typing import ClassVar

from relay.model.entries import Entry
from relay.net.addresses import host_and_port, is_among, loopback_port
from relay.util.jsonio import Json
from relay.util.structs import Struct

CAPTURE_VERSION = 2
NOT_STORED = ("client", "assembly")  # These fields last only as long as the process.


class Attribution(Struct, frozen=True):
    """Names a capture's session and agent. It is stored, because it was decided with other sessions in view."""

    session: str = ""
    agent: str = ""
    subagent: str = ""
    found_by: str = ""
    joins: str | None = None  # the key of the call that a hook announced
    side: str = ""
    repeats_wire: bool = False  # a hook that trailed a call which the gateway had already recorded
    parent: str | None = None  # of a subagent that only attribution knew for one; "" is the root agent
    spawned_by: str = ""  # the signature of the parent's tool call whose words this request opens with
    # What content told at this capture, before `metadata_only` left that content out:
    failed_tools: Sequence[str] = ()  # the ids of the tool calls that ended in failure
    spawners: dict[str, str] | None = None  # the id of the tool call that started each subagent
    kept_ids: dict[str, str] | None = None  # the ids that an earlier release gave its spans, by the ids of today


class RunInfo(Struct, frozen=True, eq=False):
    """Describes the run that a capture came through."""

    run: str = ""
    port: int = 0
    version: str = ""  # the agent's
    project: str = ""
    metadata: Json = {}
    opened_hosts: Sequence[str] = ()  # on the proxy route
    git: Json = {}  # the repository's `root`; at a launch, its `commit`, `branch` and `dirty`
    command: Sequence[str] = ()  # empty for an agent's configured one
    arguments: Sequence[str] = ()
    home: str = ""
    alias: str = ""  # the shell's name for `project`, if it was entered through a link
    replay: str = ""  # the same for all runs of one replay
    user: str = ""
    host: str = ""
    is_own: bool = True  # false for the demo, and for what another user recorded. A bundle's import decides it anew.
    repository: str = ""  # these three are as they stood at the capture
    branch: str = ""
    name: str = ""  # the session's

    @property
    def wraps_a_program(self) -> bool:
        """Return False for a daemon, which serves any program and so has no project."""
        return bool(self.project)

    def sees(self, url: str) -> bool:
        """Return whether calls to this URL come through the run's gateway."""
        address = host_and_port(url)
        return loopback_port(url) == self.port or (address is not None and is_among(self.opened_hosts, *address))


class Assembly(Struct):
    """A stream, as the body that the provider would have sent unstreamed."""

    body: Json
    finished: bool
    unreadable_events: int = 0
    gap: str = ""  # what it is known to lack


class Capture(Struct, kw_only=True):
    kind: ClassVar[str] = "unknown"
    at: int
    version: int = CAPTURE_VERSION
    attribution: Attribution = Attribution()
    position: int | None = None  # among its session's captures, once that is known
    weight: int = 0  # roughly the bytes that earlier captures did not already hold

    @property
    def stands_for(self) -> int:
        """Return how many calls, hooks or log entries would be lost with this capture."""
        return 1

    @property
    def is_outdated(self) -> bool:
        """Return whether it must be upgraded before its session is tracked."""
        return self.version == 1 and self.attribution.kept_ids is None


class HookCapture(Capture, kw_only=True):
    kind = "hook"
    agent: str
    payload: Json
    headers: dict[str, str]
    gateway: RunInfo
    is_beside_log: bool = False  # the log that it names is being followed
    cut: str = ""  # why the payload is not whole
    decisions: Sequence[Json] = ()


class LogCapture(Capture, kw_only=True):
    kind = "log"
    agent: str
    entry: Entry
    gateway: RunInfo


class Traffic(Capture, kw_only=True):
    """One half of an exchange with a provider."""

    exchange: str
    api: str
    headers: dict[str, str]
    body: Json | None = None
    text: str | None = None  # a body that is no JSON object
    cut: str = ""  # why the body is not whole


class RequestCapture(Traffic, kw_only=True):
    kind = "request"
    gateway: RunInfo
    target: str = ""
    upstream: str = ""
    decisions: Sequence[Json] = ()  # with one that stops it, it was never sent
    client: bytes = b""  # the same for one program with one credential


class ResponseCapture(Traffic, kw_only=True):
    kind = "response"
    status: int | None = None
    broken: str = ""  # why the transfer did not end normally
    first_token_at: int | None = None
    stream: str | None = None  # as it came. One that had to be masked is kept assembled, in `body`.
    finished: bool = True  # whether that assembled stream had its last event
    lost: int = 0  # how many of its events could not be read
    gap: str = ""
    is_fetch: bool = False  # it answers no call, but a request for the result of an earlier one
    is_replayed: bool = False  # it came from a recording
    is_final: bool = False  # what its reply leaves running was exported as ended
    assembly: Assembly | None = None  # so that no stream is assembled twice


class CloseCapture(Capture, kw_only=True):
    kind = "close"
    reason: str

    @property
    def stands_for(self) -> int:
        return 0


class GapCapture(Capture, kw_only=True):
    """Marks the place where captures were lost."""

    kind = "gap"
    number: int
    what: str  # a noun, such as "model call"
    cause: str

    @property
    def stands_for(self) -> int:
        return self.number


CAPTURE_KINDS: dict[str, type[Capture]] = {
    each.kind: each for each in (HookCapture, LogCapture, RequestCapture, ResponseCapture, CloseCapture, GapCapture)
}
