"""Describes what a producer hands to the recorder, just as it was seen, secrets and all."""

from collections.abc import Sequence

from relay.model.decisions import Decision
from relay.model.entries import Entry
from relay.util.jsonio import Json
from relay.util.structs import Struct, replace

Headers = list[tuple[str, str]]


def lowered(headers: Headers) -> dict[str, str]:
    return {name.lower(): value for name, value in headers}


class RawHook(Struct):
    at: int
    agent: str
    headers: Headers
    payload: Json
    size: int
    is_beside_log: bool = False
    decisions: Sequence[Decision] = ()


class RawEntry(Struct):
    """An entry from an agent's own log."""

    agent: str
    session: str
    entry: Entry
    project: str = ""
    version: str = ""  # the agent's
    size: int = 0
    remote: str = ""  # the URL of its repository
    branch: str = ""
    name: str = ""  # the session's

    @property
    def at(self) -> int:
        return self.entry.at


class RawRequest(Struct):
    at: int
    exchange: str
    api: str
    target: str
    upstream: str
    headers: Headers
    body: bytes
    decisions: Sequence[Decision] = ()

    @property
    def size(self) -> int:
        return len(self.body)


class RawResponse(Struct):
    exchange: str
    api: str
    at: int = 0
    status: int | None = None
    headers: Headers = []
    chunks: list[bytes] = []
    arrivals: list[int] = []  # when each chunk came
    size: int = 0
    broken: str = ""  # why the transfer did not end normally
    cut: str = ""  # why `chunks` is not all that was transferred
    is_dropped: bool = False  # `chunks` found no room
    is_fetch: bool = False  # of an earlier call's result, so its request was not recorded
    is_replayed: bool = False


class RawClose(Struct):
    """Asks that a session be closed."""

    at: int
    session: str
    reason: str
    only_if_idle: bool = False  # nothing has come for the session since `at`
    size: int = 0


class RawLoss(Struct):
    """Stands for captures that were lost."""

    at: int
    sample: RawHook | RawRequest | None  # with no content, but enough to tell their session
    what: str
    cause: str
    number: int = 1
    size: int = 0


Raw = RawHook | RawEntry | RawRequest | RawResponse | RawClose | RawLoss


def loss_of(raw: RawHook | RawRequest, cause: str, number: int = 1) -> RawLoss:
    if isinstance(raw, RawRequest):
        return RawLoss(raw.at, replace(raw, body=b""), "model call", cause, number)
    names = {key: value for key, value in raw.payload.items() if isinstance(value, str) and len(value) < 200}
    return RawLoss(raw.at, replace(raw, payload=names), "hook", cause, number)
