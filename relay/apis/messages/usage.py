"""What a message used, and the passes that it is billed for."""

from dataclasses import replace

from relay.apis.fields import counted, reported_cost
from relay.model.usage import Bill, Usage, with_tokens_of
from relay.util.jsonio import Json, count, label, obj, objects

# A refusal that comes before any output is free, unless it is in one of these.
_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")
_ANSWERING = ("message", "fallback_message")


def usage_of(body: Json) -> Usage:
    usage, details = _counts(obj(body.get("usage"))), obj(body.get("stop_details"))
    if body.get("stop_reason") == "refusal" and details and _is_free_refusal(usage, details):
        return replace(usage, is_waived=True)
    return usage


def _is_free_refusal(usage: Usage, details: Json) -> bool:
    return usage.completion == 0 and details.get("category") not in _BILLED_REFUSALS


def _counts(usage: Json) -> Usage:
    fresh, read = count(usage.get("input_tokens")), count(usage.get("cache_read_input_tokens"))
    lifetimes = obj(usage.get("cache_creation"))
    short, long = (count(lifetimes.get(f"ephemeral_{lifetime}_input_tokens")) for lifetime in ("5m", "1h"))
    written = count(usage.get("cache_creation_input_tokens"))
    if written is None and (short or long):
        written = (short or 0) + (long or 0)
    searches = count(obj(usage.get("server_tool_use")).get("web_search_requests"))
    return Usage(
        prompt=None if fresh is None else fresh + (read or 0) + (written or 0),
        completion=count(usage.get("output_tokens")),
        cache_read=read,
        cache_write=written,
        cache_write_5m=short,
        cache_write_1h=long,
        reasoning=count(obj(usage.get("output_tokens_details")).get("thinking_tokens")),
        web_searches=searches,
        reported_cost=reported_cost(usage),
        service_tier=label(usage.get("service_tier")),
        speed=label(usage.get("speed")),
        region=label(usage.get("inference_geo")),
        units=counted({"web_searches": searches}),
    )


def bills_of(body: Json, own: Usage, handovers: list[Json]) -> list[Bill]:
    """Empty if `own`, the top-level usage, is all. That counts only the passes of the model that answered."""
    iterations = objects(obj(body.get("usage")).get("iterations"))
    triggers = {label(obj(each.get("from")).get("model")): obj(each.get("trigger")) for each in handovers}
    fallback = next((each.get("model") for each in iterations if each.get("type") == "fallback_message"), None)
    answering, others = [], []
    for iteration in iterations:
        kind, model = label(iteration.get("type")), label(iteration.get("model"))
        usage = replace(_counts(iteration), service_tier=own.service_tier, region=own.region)
        if kind not in _ANSWERING:
            others.append(
                Bill(kind.removesuffix("_message"), model, usage if model else replace(usage, speed=own.speed))
            )
        elif fallback in (None, model):
            answering.append(usage)
        elif not _is_free_refusal(usage, triggers.get(model) or next(iter(triggers.values()), {})):
            others.append(Bill("declined attempt", model, usage))
    passes = _answering_bills(own, answering)
    return [*passes, *others] if others or len(passes) > 1 else []


def _answering_bills(own: Usage, passes: list[Usage]) -> list[Bill]:
    """One for each pass if they add up, since a long prompt's higher rate goes by the pass and not by the sum."""
    bills = [Bill("answer", "", replace(each, speed=own.speed, is_waived=own.is_waived)) for each in passes]
    summed = with_tokens_of(own, bills)
    if len(bills) < 2 or (summed.prompt, summed.completion) != (own.prompt, own.completion):
        return [Bill("answer", "", own)]
    return [Bill("answer", "", with_tokens_of(own, bills[:1])), *bills[1:]]  # the first carries the fees
