"""Parses raw requests and responses for the enforcer, and finds each one's session from headers and hooks alone."""

from collections.abc import Sequence
from typing import NamedTuple

from relay.model.captures import RequestCapture, ResponseCapture, RunInfo
from relay.model.messages import Reply, Request
from relay.model.observations import Observation, Origin, SubagentSeen
from relay.model.raw import Headers, RawRequest, RawResponse, lowered
from relay.model.spans import Input, ModelCall
from relay.spec.codec import Codec
from relay.spec.registry import Registry
from relay.util import compression
from relay.util.jsonio import parse_object
from relay.util.lru import Lru

_LARGEST_BODY = 256 << 20
_LONGEST_WAIT = 10_000_000  # from a hook to the request that it announces


def decoded(body: bytes, headers: Headers) -> tuple[bytes, str]:
    return compression.decode(body, lowered(headers).get("content-encoding", ""), _LARGEST_BODY)


def request_in(raw: RawRequest, codec: Codec, *, with_history: bool) -> Request:
    data, _ = decoded(raw.body, raw.headers)
    capture = RequestCapture(
        at=raw.at, exchange="", api=raw.api, headers=lowered(raw.headers), gateway=RunInfo(), target=raw.target
    )
    if (body := parse_object(data)) is None:
        capture.text = data.decode(errors="replace")
    else:
        left_out = () if with_history else (codec.history_field, codec.system_field, "tools")
        capture.body = {key: value for key, value in body.items() if key not in left_out}
    return codec.request_of(capture)


def reply_in(raw: RawResponse, codec: Codec) -> Reply:
    data, cut = decoded(b"".join(raw.chunks), raw.headers)
    headers = lowered(raw.headers)
    capture = ResponseCapture(
        at=raw.at, exchange="", api=raw.api, headers=headers, status=raw.status, broken=raw.broken, cut=raw.cut or cut
    )
    if codec.is_stream(data):
        capture.assembly = codec.assemble(data)
    else:
        capture.body = parse_object(data)
    return codec.reply_of(capture)


def call_of(request: Request, reply: Reply, at: int, upstream: str) -> ModelCall:
    return ModelCall(
        name=request.model,
        started=at,
        number=0,
        request=request,
        input=Input(),
        opening=(request, Input()),
        found_by="",
        seen_by=(),
        upstream=upstream,
        reply=reply,
    )


def continues(request: Request) -> tuple[str, str]:
    """Return the key of the history that the provider keeps for a request. Nothing is kept under an empty id."""
    return ("reply", request.previous_response) if request.previous_response else ("conversation", request.conversation)


def continued_by(request: Request, reply: Reply) -> list[tuple[str, str]]:
    """Return the keys by which a later request may go on from this call."""
    return [key for key in (("reply", reply.id), ("conversation", request.conversation)) if key[1]]


class Caller(NamedTuple):
    agent: str = ""
    session: str = ""
    is_recorded_elsewhere: bool = False  # by another relay, which counts it for its session and the day


class Callers:
    """Owns each subagent's session, and the calls that hooks have announced."""

    def __init__(self, registry: Registry, wrapped_agent: str, wrapped_folder: str) -> None:
        self._adapters = registry.adapters
        self._wrapped_agent = wrapped_agent
        self._wrapped_folder = wrapped_folder
        self._folders: Lru[str, str] = Lru(10_000)
        self._roots: Lru[str, str] = Lru(10_000)
        self._expected: dict[str, tuple[int, Caller]] = {}
        self._latest_session = ""

    def session_of_hook(self, origin: Origin, observations: Sequence[Observation]) -> str:
        if origin.former_session:
            self._roots.put(origin.session, self._root_of(origin.former_session))
        session = self._noted(origin.session, observations)
        self._latest_session = session or self._latest_session
        if session and origin.project and not self._folders.get(session):
            self._folders.put(session, origin.project)
        return session or (self._latest_session if self._wrapped_agent else "")

    def folder_of(self, caller: Caller) -> str:
        """Return the folder that the caller's session began in, whose project may have prices of its own."""
        return self._folders.get(caller.session) or self._wrapped_folder

    def is_subagent(self, origin: Origin) -> bool:
        return bool(origin.subagent) or (self._root_of(origin.session) != origin.session and not origin.former_session)

    def expect(self, key: str, at: int, caller: Caller) -> None:
        self._expected = {key: each for key, each in self._expected.items() if at - each[0] < _LONGEST_WAIT}
        self._expected[key] = at, caller

    def stop_expecting(self, key: str) -> None:
        self._expected.pop(key, None)

    def of_request(self, raw: RawRequest) -> Caller:
        observations, origin = self._adapters.read_traffic(lowered(raw.headers), Request())
        named = origin.session or origin.common_session
        if origin.common_parent:
            self._roots.put(named, self._root_of(origin.common_parent))
        if raw.api and not origin.agent and (announcer := self._announcer(raw.at)):
            return announcer
        session = self._noted(named, observations) or (self._latest_session if self._wrapped_agent else "")
        return Caller(origin.agent or self._wrapped_agent, session)

    def _announcer(self, at: int) -> Caller | None:
        while self._expected:
            announced_at, caller = self._expected.pop(next(iter(self._expected)))
            if at - announced_at < _LONGEST_WAIT:
                return caller
        return None

    def _noted(self, session: str, observations: Sequence[Observation]) -> str:
        root = self._root_of(session)
        for each in observations:
            if isinstance(each, SubagentSeen):
                self._roots.put(each.id, root)
        return root

    def _root_of(self, session: str) -> str:
        return self._roots.get(session) or session
