"""Whether a launch can keep to its policy."""

from relay.config.settings import Settings
from relay.spec.launch import Plan
from relay.spec.policy import COST
from relay.util.errors import RelayError


def check_policy(settings: Settings, plan: Plan, title: str) -> None:
    """Refuses a launch that would spend unseen. What else is amiss becomes a notice."""
    policy = settings.policy
    if policy.has_limit_on(COST) and plan.model and _is_unpriced(plan.model, settings):
        mend = "Run relay prices update, add it under [prices] in config.toml, or set --max-tokens instead."
        fault = f"the cost limit cannot hold, since {plan.model} has no price. {mend}"
        _object(fault, plan, is_fatal=not policy.only_observes)
    if policy.may_stop and (cause := _why_calls_escape(plan)):
        _object(f"the budget or loop guard cannot hold. {cause}", plan, is_fatal=not policy.only_observes)
    if policy.tool_rules and not plan.can_deny_tools:
        obstacle = plan.hook_obstacle or f"relay has no hook that can deny a tool of {title}."
        way_on = " To run without the rules, set fail_closed = false under [policy]." if policy.guards_tools else ""
        _object(f"tool rules do not hold in this run. {obstacle}{way_on}", plan, is_fatal=policy.guards_tools)
    if policy.adds_cache_markers and not plan.is_routed:
        plan.notices.append("cache markers cannot be added, since the traffic does not pass through relay.")


def _is_unpriced(model: str, settings: Settings) -> bool:
    from relay.prices.pricing import Prices

    return Prices(settings.prices).surely_lack(model)


def _why_calls_escape(plan: Plan) -> str:
    if plan.asks_the_enforcer:
        return ""
    if plan.left_alone:
        return plan.left_alone[0]
    return "" if plan.is_routed else "The model calls would not pass through relay. Pass --route proxy."


def _object(fault: str, plan: Plan, *, is_fatal: bool) -> None:
    if is_fatal:
        raise RelayError(fault)
    plan.notices.append(fault)
