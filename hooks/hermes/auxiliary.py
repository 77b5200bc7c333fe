"""Reads the auxiliary-call hooks, of a newer Hermes or of relay's plugin. A pair is a side task with one model call."""

from relay.hooks.hermes.calls import announced, failed, is_routed, succeeded
from relay.hooks.hermes.side_calls import AGGREGATOR, SUMMARY
from relay.model import observations as seen
from relay.model.captures import RunInfo
from relay.model.observations import COMPACTION, Observation
from relay.util.jsonio import Json, label, obj

_PURPOSES = {"title_generation": "title", "compression": COMPACTION}


def purpose_of(task: str) -> str:
    return _PURPOSES.get(task, task or "auxiliary")


def task_key(fields: Json) -> str:
    """Both hooks of an attempt have these, and its retries may have the same id."""
    if fields.get("main_call"):
        return label(fields.get("turn_id"))
    return f"auxiliary {label(fields.get('api_request_id'))} {fields.get('started_at')}"


def observe(event: str, fields: Json, run: RunInfo) -> list[Observation]:
    is_ours, is_opening = fields.get("added_by_relay"), event == "pre_auxiliary_call"
    fields = fields | {"api_request_id": fields.get("main_call") or task_key(fields)}
    if not is_ours and "input" not in obj(obj(fields.get("request")).get("body")):
        fields["api_mode"] = "chat_completions"  # which the hook sees, before a client translates it
    if fields.get("main_call"):  # the middleware tells of it, but cannot know that it will pass through the gateway
        return [announced(fields, run)] if is_opening and is_routed(fields, run) else []
    if fields.get("aux_task") == AGGREGATOR and "main_call" not in fields:
        return []  # Only the plugin can tell it from the main call, which the API hooks report.
    if fields.get("aux_task") == SUMMARY and is_routed(fields, run):  # its history already tells whose it is
        return []
    opening = seen.TurnStarted("", side=purpose_of(label(fields.get("aux_task"))), restated=True)
    if is_opening:
        call = announced(fields, run)
        call.unseen = ()
        return [opening, call]
    report = failed(fields, run) if fields.get("error") else succeeded(fields, run)
    return [opening, report, seen.TurnEnded(report.reply.error)]
