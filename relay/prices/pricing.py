"""A call's bill, line by line, and the user's own prices laid over it."""

import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

from relay.model.money import PARTIAL_OUTPUT, Charge, Pricing
from relay.model.usage import NO_USAGE, Bill, Usage
from relay.net.addresses import host_of, ip_address_of
from relay.prices.plain import Rate, Wanted, is_plain, plain_charge, plain_rates
from relay.prices.rate_cache import RateCache
from relay.prices.source import price_stamp
from relay.util.clock import moment
from relay.util.jsonio import as_text, loads
from relay.util.structs import Struct, astuple, replace

if TYPE_CHECKING:
    from relay.model.spans import ModelCall

Rates = Mapping[str, float]  # dollars a million tokens
_DEFAULT_COUNTS = astuple(NO_USAGE)
_THE_USERS_TO_PRICE = ("catalogue", "agent", "unpriced", "self-hosted")
_LOCAL_SUFFIXES = (".localhost", ".local", ".lan", ".internal", ".home", ".home.arpa", ".localdomain", ".ts.net")
# Names that only a vendor's API serves. Any other stays unpriced, which is said, rather than be priced wrongly.
_CLOSED = re.compile(
    r"claude|gpt-(?!oss|j|neo|2)|chatgpt|codex|o\d(?:-|$)|davinci|babbage|computer-use|text-embedding-(?:3|ada|0)"
    r"|gemini|grok-(?!1|2$)|sonar|voyage|composer|muse-|moonshot-v|deepseek-(?:chat|reasoner)$"
    r"|\w+stral-.*latest$|mistral-(?:medium|embed)|qwen[\d.]*-(?:max|plus|turbo|flash)"
    r"|(?:\w+\.)?(?:anthropic|amazon)\."
)
_OPEN_FILE = re.compile(r"\.gguf$|:(?:latest|[\d.]+[bm]\b|q\d)")  # as llama.cpp and Ollama name them


class Terms(NamedTuple):
    """All that a call's price depends on. It is stored, so that new prices need no captures."""

    at: int
    model: str
    usage: Usage
    bills: tuple[Bill, ...] = ()
    answering_usage: Usage | None = None
    requested_model: str = ""  # empty if it is the same, or the provider handed the call over to another model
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
        """Return the fields as a list, which is a third as long. So a new field must come last, here and in `Usage`."""
        bills = [(bill.purpose, bill.model, _counts(bill.usage)) for bill in self.bills]
        given = *self[:2], _counts(self.usage), bills or (), self.answering_usage and _counts(self.answering_usage)
        return as_text(_without_defaults((*given, *self[len(given) :]), _DEFAULT_TERMS))

    @staticmethod
    def read(stored: str) -> "Terms":
        given = loads(stored)
        given += _DEFAULT_TERMS[len(given) :]
        at, model, usage, bills, answering, *rest = given
        bills = tuple(Bill(purpose, its_model, Usage(*counts)) for purpose, its_model, counts in bills)
        return Terms(at, model, Usage(*usage), bills, None if answering is None else Usage(*answering), *rest)


_DEFAULT_TERMS = tuple(Terms(-1, "", NO_USAGE))


def _counts(usage: Usage) -> tuple[object, ...]:
    return _without_defaults(astuple(usage), _DEFAULT_COUNTS)


def _without_defaults(values: tuple[object, ...], defaults: tuple[object, ...]) -> tuple[object, ...]:
    end = len(values)
    while end and values[end - 1] == defaults[end - 1]:
        end -= 1
    return values[:end]


def terms_of(call: "ModelCall") -> Terms:
    request, reply = call.request, call.reply
    is_handed_over = any(block.kind == "fallback" for block in reply.message.extras.blocks)
    return Terms(
        at=call.started,
        model=call.model,
        usage=reply.usage,
        bills=reply.bills,
        answering_usage=reply.answering_usage,
        requested_model="" if is_handed_over or request.model == call.model else request.model,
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


class Prices(Struct, eq=False, dict=True):
    """The user's own prices, over the lists'. The lists are loaded for the first call that needs them."""

    configured: Mapping[str, Rates]
    saves_rates: bool = False  # it may write the rate cache
    of_folder: Callable[[str], Mapping[str, Rates]] | None = None  # gives the prices of a folder's sessions
    _folders: "dict[str, Prices]" = {}

    def in_folder(self, folder: str) -> "Prices":
        if self.of_folder and folder not in self._folders:
            rates = self.of_folder(folder)
            self._folders[folder] = self if rates == self.configured else Prices(rates, saves_rates=self.saves_rates)
        return self._folders.get(folder, self)

    @cached_property
    def stamp(self) -> str:
        return price_stamp()

    @cached_property
    def _rate_cache(self) -> RateCache:
        return RateCache(self.stamp, saves=self.saves_rates)

    def of_call(self, call: "ModelCall") -> Pricing:
        listed = self.listed(terms_of(call))
        return Pricing(listed, tuple(map(self.overlaid, listed)))

    def listed(self, terms: Terms) -> tuple[Charge, ...]:
        """Return a call's bill with no prices of the user's."""
        if terms.is_replayed:
            return (Charge(terms.model, "replayed", terms.usage, 0.0, calls=1),)
        if terms.usage.reported_cost is not None:
            return (Charge(terms.model, "reported", terms.usage, terms.usage.reported_cost, calls=1),)
        if terms.is_in_a_total:
            return (Charge(terms.model, "in a total", calls=1),)
        bills = terms.bills or [Bill("answer", "", terms.usage)]
        first, *others = (charge for bill in bills for charge in self._charges(terms, bill))
        if terms.agent_cost is not None and first.basis == "unpriced" and not others:
            first = replace(first, basis="agent", dollars=terms.agent_cost)
        elif terms.usage.is_output_partial:
            first = replace(first, missing=(*first.missing, PARTIAL_OUTPUT))
        return replace(first, calls=1), *others

    def list_price(self, terms: Terms, usage: Usage) -> float | None:
        """Return what the call's own model would have cost with these counts."""
        dollars = [each.dollars for each in self._charges(terms, Bill("answer", "", usage)) if each.dollars is not None]
        return sum(dollars) if dollars else None

    def plain_rates(self, terms: Terms, line: Charge) -> Rate | None:
        """Return the list's rates for a call's only line, if it is a plain one."""
        if terms.bills or line.basis != "catalogue" or not is_plain(line.usage):
            return None
        return plain_rates(line.usage, self._rate_cache.of(_wanted_by(terms, line)), moment(terms.at).date())

    def overlaid(self, listed: Charge) -> Charge:
        if not self.configured:
            return listed
        rates = self.configured_rates(listed.model) or self.configured_rates(listed.requested_model)
        if not rates or listed.basis not in _THE_USERS_TO_PRICE:
            return listed
        prompt, completion = (listed.factor * part for part in _at_rates(rates, listed.usage))
        parts = replace(listed, prompt_dollars=prompt, completion_dollars=completion)
        missing = (PARTIAL_OUTPUT,) if PARTIAL_OUTPUT in listed.missing else ()  # No price makes up for a count.
        return replace(parts, basis="configured", dollars=prompt + completion, missing=missing)

    def configured_rates(self, model: str) -> Rates | None:
        matching = (rates for pattern, rates in self.configured.items() if model and fnmatchcase(model, pattern))
        return self.configured.get(model) or next(matching, None)

    def surely_lack(self, model: str) -> bool:
        """Tell whether a model is sure to have no price, before any call to it."""
        if self.configured_rates(model) or not _names_one_model(model):
            return False
        from relay.prices.catalogue import find_listing

        return find_listing(self.stamp, model, "", "") is None

    def _charges(self, terms: Terms, bill: Bill) -> list[Charge]:
        """Return the line for a bill's tokens, and one for whatever else it is billed for."""
        line = partial(Charge, bill.model or terms.model, requested_model="" if bill.model else terms.requested_model)
        if (usage := _billable(_with_lifetime(bill.usage, terms))) is None:
            return [line("refused" if terms.is_refused else "uncounted", bill.usage)]
        if usage.is_waived:
            return [line("waived", bill.usage, dollars=0.0)]
        if _is_self_hosted(terms, bill.model or terms.model):
            return [line("self-hosted", usage)]
        unpriced = line("unpriced", usage)
        wanted, at = _wanted_by(terms, unpriced), moment(terms.at)
        if is_plain(usage) and (priced := plain_charge(unpriced, self._rate_cache.of(wanted), at.date())):
            return [priced]
        from relay.prices.catalogue import list_charges, listing_for

        return list(list_charges(unpriced, listing_for(self.stamp, wanted), wanted.region, at))


def _wanted_by(terms: Terms, line: Charge) -> Wanted:
    # A cloud's own name for a model says where it ran, which the price goes by.
    names = (line.requested_model, line.model) if terms.seller else (line.model, line.requested_model)
    upstream = "" if _is_local(terms.upstream) else terms.upstream
    return Wanted(tuple(filter(None, names)), terms.seller or terms.provider, upstream, terms.region)


def _with_lifetime(usage: Usage, terms: Terms) -> Usage:
    """Where a reply does not say how long its cache writes last, they last as long as the request asked."""
    is_said = usage.cache_write_5m is not None or usage.cache_write_1h is not None
    return usage if is_said or not terms.caches_for_an_hour else replace(usage, cache_write_1h=usage.cache_write)


def _billable(usage: Usage) -> Usage | None:
    """Return the counts to bill, or None if they are missing or contradict themselves."""
    if usage.prompt is None or usage.completion is None:
        return None
    written = usage.cache_write or 0
    if (usage.cache_read or 0) + written > usage.prompt:
        return None
    if usage.long_cache_write <= written:
        return usage
    written_1h = min(usage.cache_write_1h or 0, written)
    return replace(
        usage, cache_write_1h=written_1h, cache_write_12h=min(usage.cache_write_12h or 0, written - written_1h)
    )


def _at_rates(rates: Rates, usage: Usage) -> tuple[float, float]:
    read, written, written_long = usage.cache_read or 0, usage.cache_write or 0, usage.long_cache_write
    write_rate = rates.get("cache_write", rates["input"])
    prompt = (
        ((usage.prompt or 0) - read - written) * rates["input"]
        + read * rates.get("cache_read", rates["input"])
        + (written - written_long) * write_rate
        + written_long * rates.get("cache_write_1h", write_rate)
    )
    return prompt / 1e6, (usage.completion or 0) * rates["output"] / 1e6


def _is_self_hosted(terms: Terms, model: str) -> bool:
    """Tell a model that somebody serves themselves from a vendor's model behind a local proxy."""
    if terms.seller or not _is_local(terms.upstream):
        return False
    name = model.lower().rpartition("/")[2]
    return terms.is_self_hosted or bool(_OPEN_FILE.search(name)) or not _CLOSED.match(name)


def _names_one_model(name: str) -> bool:
    """Tell a model's own name from an alias or a reseller's, whose reply may name a priced model or give its cost."""
    return "/" not in name and bool(_CLOSED.match(name.lower()) or _OPEN_FILE.search(name.lower()))


@lru_cache(maxsize=64)
def _is_local(url: str) -> bool:
    """Tell whether the URL is on this machine, or on a private network."""
    host = host_of(url)
    if address := ip_address_of(host):
        return not address.is_global
    return bool(host) and ("." not in host or host.rstrip(".").endswith(_LOCAL_SUFFIXES))
