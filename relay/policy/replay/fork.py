"""Decides where a replay goes live, with which model, and with which history."""

import gzip
import re
from collections.abc import Callable

from relay.apis.urls import place_of
from relay.model.decisions import REPLAY, REWRITE, Decision
from relay.model.messages import Request
from relay.model.raw import RawRequest, lowered
from relay.policy.replay.recording import Recording
from relay.policy.traffic import decoded
from relay.spec.codec import Codec
from relay.util.compression import zstd
from relay.util.errors import RelayError
from relay.util.jsonio import Json, dumps_exact, parse_object

_FAMILIES = (r"claude", r"gpt|chatgpt|o\d|codex", r"gemini|gemma")
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {"zstd": zstd.compress, "gzip": gzip.compress, "": bytes}


class Fork:
    """Owns the call at which a replay goes live, and the histories that a client believes its provider to hold.

    Under a replayed reply's id the provider has the recorded tool results at best, and nothing once that has expired.
    """

    def __init__(self, recording: Recording, number: int, model: str) -> None:
        """Plan a fork, and mark the recorded calls that are not to be played. An empty `model` keeps the same one."""
        if number > len(recording.trace.calls) and recording.others:
            raise RelayError(
                f"this session has no call {number}, and its launch has other sessions. "
                f"Name the one that holds the call, as listed by: relay sessions --run {recording.trace.run}"
            )
        if not 1 <= number <= len(calls := recording.trace.calls):
            raise RelayError(f"there is no call {number}: this session has {len(calls)}. relay show lists them.")
        self.number = number
        self.call = calls[number - 1]
        self.model = model
        self._played: dict[str, tuple[RawRequest, Json]] = {}  # each reply's request and its body, by its id
        if model:
            _check_model(model, self.call.request)
        for stored in recording.calls:
            stored.is_past_the_fork = stored.call.started >= self.call.started

    def note_played(self, raw: RawRequest, reply_id: str, reply: Json) -> None:
        self._played[reply_id] = raw, reply

    def make_live(self, raw: RawRequest, model: str, codec: Codec) -> None:
        """Rewrite a request for `model` so that it can go to the provider."""
        if whole := self._with_history(_body_of(raw), codec):
            _set_body(raw, whole)
            _note_rewrite(raw, "sent with its whole history, since the reply that it continues was replayed.")
        if self.model and model == self.call.request.model:
            if named := place_of(raw.target).model:
                raw.target = raw.target.replace(named, self.model)
            if "model" in (body := _body_of(raw)):
                _set_body(raw, body | {"model": self.model})
            _note_rewrite(raw, f"sent to {self.model}, as --model asks.")

    def _with_history(self, body: Json, codec: Codec) -> Json | None:
        """Return a body with the history of the replayed reply that it continues, or None if it continues none."""
        unvisited = dict(self._played)
        later: list[tuple[Json, Json]] = []  # each request of the chain with the reply before it, the last first
        while exchange := unvisited.pop(codec.read_request(body).previous_response, None):
            later.append((body, exchange[1]))
            body = _body_of(exchange[0])
        if not later or codec.read_request(body).is_partial:
            return None
        for request, reply in reversed(later):
            body = codec.with_history(request, body, reply)
        return body


def _check_model(model: str, recorded: Request) -> None:
    if recorded.seller == "aws":
        raise RelayError("--model cannot change a Bedrock call, which is signed. Name the model in the command.")
    families = {family for family in _FAMILIES for name in (recorded.model, model) if re.match(family, name)}
    if len(families) > 1:
        raise RelayError(
            f"{model} is not from the vendor of {recorded.model}, and relay does not translate between them. "
            "Name a model of the same vendor."
        )
    if not re.fullmatch(r"[\w.:@/\[\]-]+", model):
        raise RelayError(f'"{model}" is no model\'s name. Give it as the provider spells it.')


def _note_rewrite(raw: RawRequest, reason: str) -> None:
    raw.decisions = [*raw.decisions, Decision(REWRITE, REPLAY, reason)]


def _body_of(raw: RawRequest) -> Json:
    return parse_object(decoded(raw.body, raw.headers)[0]) or {}


def _set_body(raw: RawRequest, body: Json) -> None:
    compress = _COMPRESSORS[lowered(raw.headers).get("content-encoding", "")]
    raw.body = compress(dumps_exact(body))
