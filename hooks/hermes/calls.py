"""Reads model calls from Hermes's API hooks, its auxiliary-call hooks, and our plugin's middleware."""

import ast
import warnings

from relay.apis.chat import CHAT
from relay.apis.content import Content
from relay.apis.converse import CONVERSE
from relay.apis.fields import read_error, read_usage
from relay.apis.messages import MESSAGES
from relay.apis.responses import RESPONSES
from relay.hooks.hermes.plugin import AGGREGATOR, MIXTURE, SUMMARY
from relay.model import observations as seen
from relay.model.captures import RunInfo
from relay.model.messages import Message, Reply, Request
from relay.model.observations import COMPACTION, MIDDLEWARE, CallAnnounced, CallReported, Observation, ReplyQuoted
from relay.model.shared import once
from relay.model.usage import Usage
from relay.net.addresses import without_credentials
from relay.spec.codec import Codec
from relay.util.jsonio import Json, count, label, obj, objects, string, without
from relay.util.structs import replace

CODECS: dict[str, Codec] = {"chat_completions": CHAT, "anthropic_messages": MESSAGES, "codex_responses": RESPONSES}
_CUT = "...[truncated "
_SUMMARY_ONLY = "the hook gave only a summary"
_LONGEST_REPR = 1 << 20

SIDE_CALLS = ("titles", "compactions", "other side calls")
_PURPOSES = {"title_generation": "title", "compression": COMPACTION}

_BEDROCK = "bedrock_converse"
_MADE_UP_ID = "stream-"  # Hermes's own, for a Chat Completions stream
_BROKEN_STREAM_ID = "partial-stream-stub"


def key_of(fields: Json) -> str:
    if key := label(fields.get("api_request_id") or fields.get("request_id")):
        return key
    numbered = label(fields.get("api_call_count"))
    return numbered and f"{label(fields.get('turn_id') or fields.get('task_id'))}:{numbered}"


def is_routed(fields: Json, run: RunInfo) -> bool:
    return run.sees(string(fields.get("base_url")))


def announced(fields: Json, run: RunInfo, request: Request | None = None) -> CallAnnounced:
    tool_count = count(fields.get("tool_count"))
    # Only a newer Hermes gives this field, and its auxiliary hooks may tell of most side calls.
    side_calls = ("some side calls",) if "system_prompt" in fields else SIDE_CALLS
    return CallAnnounced(
        key=key_of(fields),
        request=request or _request(fields),
        routed=is_routed(fields, run),
        provider=label(fields.get("provider")),
        upstream=without_credentials(string(fields.get("base_url"))),
        offers_tools=None if tool_count is None else tool_count > 0,
        whole_history=bool(objects(fields.get("request_messages"))),
        unseen=(*side_calls, "replies cut at the cap"),
    )


def _request(fields: Json) -> Request:
    """Read a hook's request. `request_messages` is whole, but Hermes cuts `request` as it grows, down to a preview."""
    mode, envelope = label(fields.get("api_mode")), obj(fields.get("request"))
    body, messages = obj(envelope.get("body")), objects(fields.get("request_messages"))
    normalised = objects(fields.get("conversation_history"))
    codec = CODECS.get(mode, CHAT)
    if mode and mode not in CODECS:
        request = codec.read_request({"messages": normalised or messages})
        request.api, request.incomplete = mode, f"{mode} is recorded from the hook's own summary"
    elif messages or body.get(codec.history_field):
        request = codec.read_request(body | ({codec.history_field: messages} if messages else {}))
        _mend_system_prompt(request, fields)
        texts = [each.text for each in (*request.system, *(() if messages else request.history))]
        is_cut = not body or any(_CUT in text[-40:] for text in (*texts, *(each.description for each in request.tools)))
        request.incomplete = "the hook's copy of the request was cut" if is_cut else ""
    else:
        request = CHAT.read_request({"messages": normalised})
        request.api, request.caching, request.incomplete = codec.api, codec.caching, _SUMMARY_ONLY
        _mend_system_prompt(request, fields)
    request.model = request.model or label(fields.get("model"))
    return request


def _mend_system_prompt(request: Request, fields: Json) -> None:
    """Fill in the system prompt, which newer Hermes gives apart, and uncut."""
    is_lacking = not request.system or any(_CUT in each.text[-40:] for each in request.system)
    if is_lacking and (whole := Content().add(fields.get("system_prompt")).texts):
        request.system = tuple(Message("system", (text,)) for text in whole)


def quoted(fields: Json) -> list[ReplyQuoted]:
    history = objects(fields.get("conversation_history"))
    last = next((each for each in reversed(history) if each.get("role") == "assistant"), None)
    return [ReplyQuoted(once(CHAT.read_message, last)[0])] if last else []


def succeeded(fields: Json, run: RunInfo) -> CallReported:
    response = obj(fields.get("response"))
    codec = CODECS.get(label(fields.get("api_mode")), CHAT)
    reply = codec.read_reply(response) or _normalised_reply(fields, obj(response.get("assistant_message")))
    if usage := obj(fields.get("usage")) or ({} if reply.usage.prompt is not None else obj(response.get("usage"))):
        reply.usage = _usage(usage)
    reply.model = label(fields.get("response_model")) or reply.model or label(fields.get("model"))
    reply.finish_reason = label(fields.get("finish_reason") or response.get("finish_reason")) or reply.finish_reason
    return CallReported(key_of(fields), reply, routed=is_routed(fields, run))


def _normalised_reply(fields: Json, message: Json) -> Reply:
    # The repr is never cut, and in some modes it has the reasoning.
    whole = obj(fields.get("assistant_message")) or _read_repr(string(fields.get("assistant_message")))
    is_cut = _CUT in str(message)
    if whole and (is_cut or not message):
        message, is_cut = whole, False
    read = CHAT.read_message({"reasoning": whole.get("reasoning")} | message | {"role": "assistant"})[0]
    incomplete = "the hook's copy of the reply was cut" if is_cut else "" if message else _SUMMARY_ONLY
    return Reply(read, incomplete=incomplete)


def _read_repr(text: str) -> Json:
    """Parse `NormalizedResponse(content='…', tool_calls=[ToolCall(…)], …)` as an object. Nothing is evaluated."""

    def value(node: ast.expr) -> object:
        if isinstance(node, ast.Call):
            return {keyword.arg: value(keyword.value) for keyword in node.keywords if keyword.arg}
        if isinstance(node, ast.List):
            return [value(item) for item in node.elts]
        return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None

    if not text.startswith("NormalizedResponse(") or len(text) > _LONGEST_REPR:
        return {}
    try:
        with warnings.catch_warnings(action="ignore"):
            return obj(value(ast.parse(text, mode="eval").body))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}


def _usage(usage: Json) -> Usage:
    read, written = count(usage.get("cache_read_tokens")), count(usage.get("cache_write_tokens"))
    fresh, prompt = count(usage.get("input_tokens")), count(usage.get("prompt_tokens"))
    common = read_usage(usage, None)
    return replace(
        common,
        prompt=fresh + (read or 0) + (written or 0) if prompt is None and fresh is not None else prompt,
        cache_read=common.cache_read if read is None else read,
        cache_write=written,
    )


def failed(fields: Json, run: RunInfo) -> CallReported:
    cause = read_error(fields.get("error")) or label(fields.get("reason")) or "the call failed"
    reply = Reply(model=label(fields.get("model")), status=count(fields.get("status_code")), error=cause)
    attempt = f"{label(fields.get('retry_count'))} {fields.get('ended_at')}"
    return CallReported(key_of(fields), reply, attempt, final=False, routed=is_routed(fields, run))


def auxiliary_key(fields: Json) -> str:
    """Return a key that both hooks of one attempt have. The id is not enough, since retries may share it."""
    if fields.get("main_call"):
        return label(fields.get("turn_id"))
    return f"auxiliary {label(fields.get('api_request_id'))} {fields.get('started_at')}"


def auxiliary_observations(event: str, fields: Json, run: RunInfo) -> list[Observation]:
    """Read an auxiliary-call hook, of a newer Hermes or of our plugin. A pair is a side task with one model call."""
    is_ours, is_opening = fields.get("added_by_relay"), event == "pre_auxiliary_call"
    task = label(fields.get("aux_task"))
    fields = fields | {"api_request_id": fields.get("main_call") or auxiliary_key(fields)}
    if not is_ours and "input" not in obj(obj(fields.get("request")).get("body")):
        fields["api_mode"] = "chat_completions"  # which the hook sees, before a client translates it
    if fields.get("main_call"):  # the middleware tells of it, but cannot know that it will pass through the gateway
        return [announced(fields, run)] if is_opening and is_routed(fields, run) else []
    if task == AGGREGATOR and "main_call" not in fields:
        return []  # Only the plugin can tell it from the main call, which the API hooks report.
    if task == SUMMARY and is_routed(fields, run):  # its history already tells whose it is
        return []
    opening = seen.TurnStarted("", side=_PURPOSES.get(task, task or "auxiliary"), restated=True)
    if is_opening:
        call = announced(fields, run)
        call.unseen = ()
        return [opening, call]
    report = failed(fields, run) if fields.get("error") else succeeded(fields, run)
    return [opening, report, seen.TurnEnded(report.reply.error)]


def middleware_request(fields: Json, run: RunInfo) -> CallAnnounced:
    call = announced(fields, run, _whole_request(fields))
    call.source, call.whole_history = MIDDLEWARE, True
    if "request" not in fields:
        call.request.model = label(fields.get("model"))
        call.request.incomplete, call.whole_history = "the request was too large to keep", False
    call.offers_tools = bool(call.request.tools)
    call.unseen = () if fields.get("has_auxiliary_hooks") else SIDE_CALLS
    call.makes_other_calls = call.provider == MIXTURE
    call.can_wait = fields.get("can_wait") is True
    return call


def _whole_request(fields: Json) -> Request:
    mode, body = label(fields.get("api_mode")), obj(obj(fields.get("request")).get("body"))
    if mode != _BEDROCK:
        return CODECS.get(mode, CHAT).read_request(body)
    in_the_url = ("modelId", "__bedrock_region__")
    request = CONVERSE.read_request(without(body, *in_the_url))
    request.model, request.region = (label(body.get(key)) for key in in_the_url)
    request.seller = "aws"
    return request


def middleware_reply(fields: Json, run: RunInfo) -> CallReported:
    """Read a reply. Hermes has made Bedrock's into one of Chat Completions by now."""
    codec = CODECS.get(label(fields.get("api_mode")), CHAT)
    reply = codec.read_reply(obj(fields.get("response"))) or Reply(error="the reply was of no known form")
    if reply.id == _BROKEN_STREAM_ID:
        reply.id, reply.finish_reason, reply.is_capped = "", "", False
        reply.error = "the stream ended before its last event"
    elif reply.id.startswith(_MADE_UP_ID):
        reply.id = ""
    return CallReported(key_of(fields), reply, routed=is_routed(fields, run), source=MIDDLEWARE)
