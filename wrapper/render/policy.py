"""Shows a policy, and what it has done, in the terminal."""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from relay.model.decisions import REWRITE, WARN, Decision
from relay.spec.policy import COST, DAEMON, DAY, RUN, SESSION, Policy
from relay.wrapper.render import terminal

if TYPE_CHECKING:
    from relay.policy.enforcer import Enforcer

log = logging.getLogger("relay")
_PERIODS = {RUN: "a run", DAEMON: "for the daemon", SESSION: "a session", DAY: "a day"}


def policy_lines(policy: Policy) -> Iterator[str]:
    for limit in policy.limits:
        noun = (
            "" if limit.measure == COST else f" {limit.measure.removesuffix('s') if limit.most == 1 else limit.measure}"
        )
        yield f"at most {limit.spelled(limit.most)}{noun} {_PERIODS[limit.scope]}"
    if policy.max_repeats:
        yield f"stop when a tool call gives the same result {policy.max_repeats} times in a row"
    for rule in policy.tool_rules:
        yield f"deny {rule.tool}" + (f" with arguments that match {rule.arguments.pattern}" if rule.arguments else "")
    if policy.adds_cache_markers:
        yield "add cache markers to requests that have none"
    if policy and policy.only_observes:
        yield "observe only: nothing is stopped, denied or rewritten"
    elif policy.failure_mode:
        yield f"if relay cannot decide, it fails {policy.failure_mode}"


def tell(decision: Decision) -> None:
    if decision.action != REWRITE:
        terminal.warn(f"{decision.name}: {decision.reason}")


def tell_warning(decision: Decision) -> None:
    """Print only a warning, since a stop reaches the user through the agent, and again in the summary."""
    if decision.action == WARN:
        tell(decision)


def report(enforcer: "Enforcer", model_calls: int, *, has_told_warnings: bool = True) -> None:
    outcome = enforcer.outcome
    for key, decision in sorted(outcome.first.items(), key=lambda item: item[1].stops):
        times = "" if outcome.counts[key] == 1 else f" ({outcome.counts[key]:,} times)"
        if decision.action == REWRITE:
            added = "would have added" if decision.observed else "added"
            log.info("%s cache markers to %s", added, terminal.plural(outcome.counts[key], "request"))
        elif not (decision.action == WARN and (has_told_warnings or outcome.has_stopped_work)):
            name = "stopped only side calls" if decision.stops and not outcome.has_stopped_work else decision.name
            terminal.warn(f"{name}{times}: {decision.reason}")
    if (pending := enforcer.pending_stop()) and (pending.name, pending.rule) not in outcome.first:
        terminal.warn(f"the next model call would have been stopped: {pending.reason}")
    elif enforcer.policy.may_stop and not (model_calls or outcome.refusals):
        terminal.warn("relay saw no model call, so if any was made, the policy was not applied to it.")
