"""Says what a run has recorded, and what its policy is and has done."""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from relay.model.decisions import REWRITE, WARN, Decision
from relay.spec.policy import DAEMON, DAY, RUN, SESSION, Policy
from relay.store.location import store_path
from relay.util.text import inflected
from relay.wrapper.render.costs import caveats, limit_text, total_cost
from relay.wrapper.render.terminal import first_few, plural, tokens, warn

if TYPE_CHECKING:
    from relay.gateway.proxy_run import ProxyRun
    from relay.policy.enforcer import Enforcer
    from relay.recorder.export_runner import ExportRunner

log = logging.getLogger("relay")
_LISTED_FILES = 3
_NAMED_HOSTS = 8
_PERIODS = {RUN: "a run", DAEMON: "for the daemon", SESSION: "a session", DAY: "a day"}
_UNFINISHED = (
    "recovery is unfinished: some sessions are kept on disk, and not yet exported. "
    "relay goes on with it at its next start. To finish it now, run: relay recover"
)
# How the kinds of problem begin that show that a request came.
_TRAFFIC_PROBLEMS = ("unrecorded ", "requests refused", "WebSockets refused", "unreadable bodies", "captures ")
_UNASKED_USAGE = (
    "%s had no token counts, because the client did not ask for them. Have it set %s to true; "
    "in LangChain, pass stream_usage=True to ChatOpenAI."
)


def report(
    runner: "ExportRunner",
    enforcer: "Enforcer | None" = None,
    proxy: "ProxyRun | None" = None,
    if_silent: str = "",
    *,
    has_told_warnings: bool = True,
) -> None:
    """`if_silent` is the launcher's guess at why nothing would be recorded."""
    calls = runner.delivery.tally.totals.model_calls
    if runner.delivery.tally.sessions:
        _report_counts(runner)
        _report_outputs(runner)
    if_no_call = _why_proxy_saw_no_call(proxy) if proxy else ""
    if enforcer and enforcer.outcome.refusals:
        if_no_call = "the first was stopped."
    if runner.is_unfinished:
        log.warning(_UNFINISHED)
    elif silence := _silence(runner, if_silent, if_no_call):
        log.warning("%s", silence)
    if interrupted := runner.recovery.interrupted:
        log.info("closed %s that a killed run had left open", plural(interrupted, "session"))
    for kind, problem in runner.health.problems().items():
        times = f"{problem['count']:,}" if kind.startswith("captures") else plural(problem["count"], "time")
        state = "still failing" if problem["ongoing"] else times
        log.warning("%s (%s): %s", kind, state, problem["cause"])
    for exporter in runner.exporters:
        if pending := runner.undelivered.get(exporter.destination.key):
            what, where, them = exporter.counted(pending), exporter.destination.where, inflected(pending, "it", "them")
            log.warning("%s pending for %s; a later run of relay will deliver %s.", what, where, them)
    if proxy and calls and not proxy.requests:
        log.warning("only hooks saw the model calls: %s", _why_proxy_saw_no_call(proxy))
    elif proxy and calls and proxy.tunnelled:
        log.info("%-13s %s", "passed unread", _some_of(proxy.tunnelled))
    if proxy and proxy.tunnelled and enforcer and enforcer.policy.limits:
        log.warning("the budget counts nothing that passed unread. If a provider is among it, pass --record-host.")
    if enforcer:
        _report_policy(enforcer, calls, has_told_warnings=has_told_warnings)


def _report_counts(runner: "ExportRunner") -> None:
    tally, totals = runner.delivery.tally, runner.delivery.tally.totals
    numbers = {"side": totals.side_calls, "failed": totals.failed_calls}
    kinds = ", ".join(f"{number} {kind}" for kind, number in numbers.items() if number)
    calls = plural(totals.model_calls, "model call") + (f" ({kinds})" if kinds else "")
    counts = [plural(tally.turns, "turn"), calls, plural(tally.tool_calls, "tool call")]
    if tally.subagents:
        counts.append(plural(tally.subagents, "subagent"))
    log.info("%s %s", "counted so far:" if runner.is_unfinished else "recorded", ", ".join(counts))
    if tally.masked_values:
        log.info("masked %s", plural(tally.masked_values, "value"))
    if totals.prompt_tokens is not None or totals.unpriced_calls:
        cached = f" ({tokens(totals.cached_tokens)} cached)" if totals.cached_tokens else ""
        prompt = f"{tokens(totals.prompt_tokens)} {inflected(totals.prompt_tokens, 'token')}"
        usage = f"{prompt} in{cached}, {tokens(totals.completion_tokens)} out"
        log.info("%s; cost %s", usage, total_cost(totals) or "-")
    for line in caveats([totals]):
        log.info("%s", line)
    for option, number in tally.unasked_usage.items():
        log.warning(_UNASKED_USAGE, plural(number, "stream"), option)


def _silence(runner: "ExportRunner", if_silent: str, if_no_call: str) -> str:
    """Explain why a wrapped run has no model call to show.

    Where traffic did come, the launcher's guess would mislead.
    """
    tally, health = runner.delivery.tally, runner.health
    if tally.totals.model_calls or not (if_silent or if_no_call):
        return ""
    if any(kind.startswith(_TRAFFIC_PROBLEMS) for kind in health.problems()):
        return "traffic reached relay, but is not in the record, for the reasons below."
    if health.calls_recorded_elsewhere:
        return "another relay inside this run recorded the model calls; relay sessions lists them."
    if health.failed_posts:
        return (
            f"{plural(health.failed_posts, 'POST')} passed through relay and failed, in no API that it reads. "
            "Check the base URL and the upstream, which --dry-run prints."
        )
    if if_no_call:
        return f"no model call was recorded: {if_no_call}"
    if not tally.sessions:
        return f"nothing was recorded: {if_silent}"
    if tally.turns:
        return "no model call was recorded: the agent made none, or its traffic did not pass through relay."
    return ""


def _why_proxy_saw_no_call(run: "ProxyRun") -> str:
    if run.opened and not run.requests:
        return (
            f"a client connected to {_some_of(run.opened)} and asked nothing, so it probably does not trust this run's "
            "CA. It may bring certificates of its own, as Java does; try --route base-url."
        )
    if run.tunnelled:
        return f"{_some_of(run.tunnelled)} passed unread. If models are served there, name it with --record-host."
    if run.requests:
        return "requests passed to the hosts that are recorded, but none was a call in an API that relay reads."
    return (
        "nothing came to the proxy. The program made no call, or it ignores HTTPS_PROXY, as Node's fetch does unless "
        "NODE_USE_ENV_PROXY=1 is set (Node 22.21 or 24). A server on this machine, or on plain HTTP, needs "
        "--record-host with its URL."
    )


def _some_of(hosts: set[str]) -> str:
    return first_few(sorted(hosts), _NAMED_HOSTS)


def _report_outputs(runner: "ExportRunner") -> None:
    for exporter in runner.exporters:
        destination, files = exporter.destination, list(exporter.outputs)
        if exporter.is_remote and destination.key not in runner.undelivered:
            log.info("%-13s %s", destination.kind, destination.where)
        for place in files if len(files) <= _LISTED_FILES else [destination.where]:
            log.info("%-13s %s", destination.kind, place)
    log.info("%-13s %s", "store", store_path())
    tally = runner.delivery.tally
    if tally.has_several_sessions:
        log.info("%-13s relay sessions --run %s", "to list them", runner.run.name)
    log.info("%-13s relay show %s", "the largest" if tally.has_several_sessions else "to see it", tally.main_session)


def tell(decision: Decision) -> None:
    if decision.action != REWRITE:
        warn(f"{decision.name}: {decision.reason}")


def tell_warning(decision: Decision) -> None:
    """Print only a warning, since a stop reaches the user through the agent, and again in the summary."""
    if decision.action == WARN:
        tell(decision)


def _report_policy(enforcer: "Enforcer", model_calls: int, *, has_told_warnings: bool) -> None:
    outcome = enforcer.outcome
    for key, decision in sorted(outcome.first.items(), key=lambda item: item[1].stops):
        times = "" if outcome.counts[key] == 1 else f" ({outcome.counts[key]:,} times)"
        if decision.action == REWRITE:
            added = "would have added" if decision.observed else "added"
            log.info("%s cache markers to %s", added, plural(outcome.counts[key], "request"))
        elif not (decision.action == WARN and (has_told_warnings or outcome.has_stopped_work)):
            name = "stopped only side calls" if decision.stops and not outcome.has_stopped_work else decision.name
            warn(f"{name}{times}: {decision.reason}")
    if (pending := enforcer.pending_stop()) and (pending.name, pending.rule) not in outcome.first:
        warn(f"the next model call would have been stopped: {pending.reason}")
    elif enforcer.policy.may_stop and not (model_calls or outcome.refusals):
        warn("relay saw no model call, so if any was made, the policy was not applied to it.")


def policy_lines(policy: Policy) -> Iterator[str]:
    for limit in policy.limits:
        yield f"at most {limit_text(limit)} {_PERIODS[limit.scope]}"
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
