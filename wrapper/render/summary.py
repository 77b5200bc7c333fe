"""Prints what relay says when it exits."""

import logging
from typing import TYPE_CHECKING

from relay.recorder.export_runner import ExportRunner
from relay.store.location import store_path
from relay.wrapper.render.costs import caveats, total_cost
from relay.wrapper.render.terminal import Progress, plural, tokens

if TYPE_CHECKING:
    from relay.recorder.recorder import Recorder

log = logging.getLogger("relay")
_LISTED_FILES = 3
_UNFINISHED = (
    "recovery is unfinished: some sessions are kept on disk, and not yet exported. "
    "relay goes on with it at its next start. To finish it now, run: relay recover"
)
# How the kinds of problem begin that show that a request came.
_TRAFFIC_PROBLEMS = (
    "unrecorded ",
    "requests refused",
    "WebSockets refused",
    "unreadable bodies",
    "captures ",
)
_UNASKED_USAGE = (
    "%s had no token counts, because the client did not ask for them. Have it set %s to true; "
    "in LangChain, pass stream_usage=True to ChatOpenAI."
)


def report(runner: ExportRunner, if_silent: str = "", if_no_call: str = "") -> None:
    tally, totals = runner.delivery.tally, runner.delivery.tally.totals
    if tally.sessions:
        kinds = [
            f"{number} {kind}"
            for kind, number in (("side", totals.side_calls), ("failed", totals.failed_calls))
            if number
        ]
        counts = [
            plural(tally.turns, "turn"),
            plural(totals.model_calls, "model call") + (f" ({', '.join(kinds)})" if kinds else ""),
            plural(tally.tool_calls, "tool call"),
        ]
        if tally.subagents:
            counts.append(plural(tally.subagents, "subagent"))
        log.info("%s %s", "counted so far:" if runner.is_unfinished else "recorded", ", ".join(counts))
        if tally.masked_values:
            log.info("masked %s", plural(tally.masked_values, "value"))
        if totals.prompt_tokens is not None or totals.unpriced_calls:
            cached = f" ({tokens(totals.cached_tokens)} cached)" if totals.cached_tokens else ""
            cost = total_cost(totals) or "-"
            log.info(
                "%s tokens in%s, %s out; cost %s",
                tokens(totals.prompt_tokens),
                cached,
                tokens(totals.completion_tokens),
                cost,
            )
        for line in caveats([totals]):
            log.info("%s", line)
        for option, number in tally.unasked_usage.items():
            log.warning(_UNASKED_USAGE, plural(number, "stream"), option)
        _report_outputs(runner)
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
            where = exporter.destination.where
            log.warning("%s %s pending for %s; a later run of relay will deliver them.", pending, exporter.unit, where)


def _silence(runner: ExportRunner, if_silent: str, if_no_call: str) -> str:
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


def _report_outputs(runner: ExportRunner) -> None:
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


def stop_with_progress(recorder: "Recorder") -> None:
    progress = Progress(after=3)

    def tell(unstored: int) -> None:
        storing = f"still storing {plural(unstored, 'capture')}; Ctrl-C drops them."
        progress.say(storing if unstored else "everything is stored; finishing an export. Ctrl-C leaves it for later.")

    recorder.stop(tell=tell)
