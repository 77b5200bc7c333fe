"""Decides where a replay goes live, with which model, and with which history."""

import gzip
import re
from collections.abc import Callable
from typing import NamedTuple

from relay.apis.urls import place_of
from relay.model.decisions import REPLAY, REWRITE, Decision
from relay.model.raw import RawRequest
from relay.policy.replay.recording import Recording
from relay.policy.traffic import decoded, lowered
from relay.spec.codec import Codec
from relay.util.compression import zstd
from relay.util.errors import RelayError
from relay.util.jsonio import Json, dumps_exact, parse_object

_FAMILIES = (r"claude", r"gpt|chatgpt|o\d|codex", r"gemini|gemma")
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {"zstd": zstd.compress, "gzip": gzip.compress, "": bytes}


class Fork(NamedTuple):
    number: int
    started: int  # when that call began in the recording
    recorded_model: str
    model: str  # empty for the same


def fork_of(recording: Recording, number: int, model: str) -> Fork:
    """Plan a fork at a call, and mark the recorded calls that are not to be played."""
    if number > len(recording.trace.calls) and recording.others:
        raise RelayError(
            f"this session has no call {number}, and its launch has other sessions. "
            f"Name the one that holds the call, as listed by: relay sessions --run {recording.trace.run}"
        )
    if not 1 <= number <= len(calls := recording.trace.calls):
        raise RelayError(f"there is no call {number}: this session has {len(calls)}. relay show lists them.")
    call = calls[number - 1]
    if model and call.request.seller == "aws":
        raise RelayError("--model cannot change a Bedrock call, which is signed. Name the model in the command.")
    families = {_family_of(name) for name in (call.request.model, model)}
    if None not in families and len(families) > 1:
        raise RelayError(
            f"{model} is not from the vendor of {call.request.model}, and relay does not translate between them. "
            "Name a model of the same vendor."
        )
    if model and not re.fullmatch(r"[\w.:@/\[\]-]+", model):
        raise RelayError(f'"{model}" is no model\'s name. Give it as the provider spells it.')
    for stored in recording.calls:
        stored.is_past_the_fork = stored.call.started >= call.started
    return Fork(number, call.started, call.request.model, model)


def _family_of(model: str) -> str | None:
    return next((family for family in _FAMILIES if re.match(family, model)), None)


def change_model(raw: RawRequest, model: str) -> None:
    if named := place_of(raw.target).model:
        raw.target = raw.target.replace(named, model)
    body = _body_of(raw)
    if "model" in body:
        _set_body(raw, body | {"model": model})
    raw.decisions = [*raw.decisions, Decision(REWRITE, REPLAY, f"sent to {model}, as --model asks.")]


class PlayedHistories:
    """Owns the histories that a client believes its provider to hold, though only the replay has seen them.

    Under a replayed reply's id the provider has the recorded tool results at best, and nothing once that has expired.
    """

    def __init__(self) -> None:
        self._exchanges: dict[str, tuple[RawRequest, Json]] = {}  # each reply's request and its body, by its id

    def note(self, raw: RawRequest, reply_id: str, reply: Json) -> None:
        self._exchanges[reply_id] = raw, reply

    def fill_in(self, raw: RawRequest, codec: Codec) -> None:
        """Give a live request the history of the replayed reply that it continues, if it continues one."""
        body, unvisited = _body_of(raw), dict(self._exchanges)
        later: list[tuple[Json, Json]] = []  # each request of the chain with the reply before it, the last first
        while exchange := unvisited.pop(codec.read_request(body).previous_response, None):
            later.append((body, exchange[1]))
            body = _body_of(exchange[0])
        if not later or codec.read_request(body).is_partial:
            return
        for request, reply in reversed(later):
            body = codec.with_history(request, body, reply)
        _set_body(raw, body)
        reason = "sent with its whole history, since the reply that it continues was replayed."
        raw.decisions = [*raw.decisions, Decision(REWRITE, REPLAY, reason)]


def _body_of(raw: RawRequest) -> Json:
    return parse_object(decoded(raw.body, raw.headers)[0]) or {}


def _set_body(raw: RawRequest, body: Json) -> None:
    compress = _COMPRESSORS[lowered(raw.headers).get("content-encoding", "")]
    raw.body = compress(dumps_exact(body))
