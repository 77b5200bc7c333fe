"""All that a call's price depends on. It is stored, so that new prices need no captures."""

from dataclasses import fields
from typing import TYPE_CHECKING, NamedTuple

from relay.model.usage import NO_USAGE, Bill, Usage
from relay.util.jsonio import Json, as_text, loads

if TYPE_CHECKING:
    from relay.model.spans import ModelCall

_COUNTS = {each.name: getattr(NO_USAGE, each.name) for each in fields(Usage)}


class Terms(NamedTuple):
    at: int
    model: str
    usage: Usage
    bills: tuple[Bill, ...] = ()
    answering_usage: Usage | None = None
    requested_model: str = ""  # empty if the provider handed the call over to another model
    upstream: str = ""
    provider: str = ""
    seller: str = ""
    region: str = ""
    caches_for_an_hour: bool = False
    agent_cost: float | None = None
    is_replayed: bool = False
    is_in_a_total: bool = False
    is_refused: bool = False
    is_self_hosted: bool = False

    def stored(self) -> str:
        given = {name: value for name, value in self._asdict().items() if value or name not in self._field_defaults}
        given |= {name: _counts(given[name]) for name in ("usage", "answering_usage") if name in given}
        if self.bills:
            given["bills"] = [(bill.purpose, bill.model, _counts(bill.usage)) for bill in self.bills]
        return as_text(given)

    @staticmethod
    def read(stored: str) -> "Terms":
        given = loads(stored)
        given |= {name: Usage(**given[name]) for name in ("usage", "answering_usage") if name in given}
        bills = tuple(Bill(purpose, model, Usage(**counts)) for purpose, model, counts in given.pop("bills", ()))
        return Terms(**given, bills=bills)


def _counts(usage: Usage) -> Json:
    return {name: value for name, default in _COUNTS.items() if (value := getattr(usage, name)) != default}


def terms_of(call: "ModelCall") -> Terms:
    request, reply = call.request, call.reply
    is_handed_over = any(block.kind == "fallback" for block in reply.message.extras.blocks)
    return Terms(
        at=call.started,
        model=call.model,
        usage=reply.usage,
        bills=reply.bills,
        answering_usage=reply.answering_usage,
        requested_model="" if is_handed_over else request.model,
        upstream=call.upstream,
        provider=call.provider,
        seller=request.seller,
        region=request.region,
        caches_for_an_hour=request.cache_seconds == 3600,
        agent_cost=call.agent_cost,
        is_replayed=reply.is_replayed,
        is_in_a_total=reply.is_in_a_total,
        is_refused=call.is_refused,
        is_self_hosted=reply.is_self_hosted,
    )
