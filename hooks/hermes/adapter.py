"""Reads and answers Hermes's hooks. Checked against Hermes 0.19.0, and the source of 0.21."""

import re
import uuid
from collections.abc import Callable, Mapping

from relay.apis.chat import CHAT_SHAPE, MESSAGE
from relay.apis.content import Content
from relay.apis.converse import CONVERSE_SHAPE
from relay.apis.messages import MESSAGES_SHAPE
from relay.apis.replies import ReplyParts, can_render, written_reply
from relay.apis.responses import ITEM, RESPONSES_SHAPE
from relay.apis.shapes import PART
from relay.hooks.common.adapter import CommonTools, tool_request
from relay.hooks.common.conventions import HOOK_SHAPE, MCP_TOOL_NAME, UUID, exit_code_failure
from relay.hooks.hermes import calls, plugin
from relay.model import observations as seen
from relay.model.captures import RunInfo
from relay.model.messages import Message, Request, ToolRequest
from relay.model.observations import Observation, Origin, Reading
from relay.model.raw import RawRequest
from relay.model.spans import INTERRUPTED
from relay.spec.adapter import Answers, LocalResponse, Spawn
from relay.spec.api import Provider
from relay.spec.kept import ERROR, Fields, contents, counts, either, labels
from relay.util.jsonio import Json, as_text, count, label, obj, objects, parse_object, string

_BODY = either(CHAT_SHAPE, MESSAGES_SHAPE, RESPONSES_SHAPE, CONVERSE_SHAPE, labels("modelId __bedrock_region__"))
_ANY_MESSAGE = _BODY["messages"]
assert isinstance(_ANY_MESSAGE, dict)
_FIELDS: Fields = {
    **HOOK_SHAPE,
    **ERROR,
    **labels("task_id subagent_id tool_call_id platform completed interrupted ended_at error_type status_code"),
    **labels("api_request_id api_call_count api_mode base_url provider response_model finish_reason retry_count"),
    **labels("tool_count child_session_id child_subagent_id child_role child_status"),
    **labels("middleware_follows has_auxiliary_hooks aux_task started_at main_call added_by_relay first_session_id"),
    **contents("assistant_response result error_message child_goal child_summary"),
    **counts("usage"),
    "user_message": PART,
    "system_prompt": PART,
    "assistant_message": MESSAGE,
    "conversation_history": MESSAGE,
    "request_messages": either(_ANY_MESSAGE, ITEM),
    "request": {"body": _BODY},
    "response": _BODY | labels("finish_reason") | {"assistant_message": MESSAGE},
}

_REVIEW = "Review the conversation above"
_TITLE_REQUEST = re.compile(r"User: (.*?)\n\nAssistant: ", re.DOTALL)
_NOT_RUN = ("[Tool execution cancelled", "[Tool execution skipped", '{"error": "Tool execution cancelled')
_NAMES_SESSIONS = "You name chat sessions. Given the user's opening message, write a title"  # in a newer Hermes
_LONGEST_QUOTE = 500  # of the prompt, in a title request
_CUT_QUOTE = "[the start of a long prompt]"

_COMPACTION = b"You are a summarization agent"

# A person may type the first words too.
_OWN_REVIEWS = tuple(f"{_REVIEW} and {aim}" for aim in ("consider saving", "update the skill", "update two things"))


class Hermes(CommonTools):
    name = "hermes"
    injected_prefixes = (
        "[ASYNC DELEGATION",
        "[System: ",
        "[IMPORTANT: Background process",
        "[IMPORTANT: MCP servers",
        "[Continuing toward ",
        "[Your active task list",
        _REVIEW,
    )
    mcp_tool_names = (MCP_TOOL_NAME, r"mcp_([^_]+)_")
    # How Hermes's own guards count a repeated read or search.
    stamps = re.compile(r'(?:region|search) \d+ times|"(?:already_read|already_searched|\w*duration_seconds)": [\d.]+')
    made_ids = (r"\b(proc_[0-9a-f]{6,})", r"\b(deleg_[0-9a-f]{6,})")
    noise = (r'"\w*(?:duration|uptime)\w*": [\d.]+', r'"pid": \d+')
    shape = _FIELDS | {"extra": _FIELDS}
    nested_fields = ("extra",)
    signature = "You run on Hermes Agent"
    knows_traffic_by_content = True
    compaction_prefixes = ("[CONTEXT COMPACTION", "[CONTEXT SUMMARY]", "[PRIOR CONTEXT")

    def read_hook(self, payload: Json, run: RunInfo) -> Reading:
        fields = payload | obj(payload.get("extra"))
        event, session = label(payload.get("hook_event_name")), label(payload.get("session_id"))
        turn = label(fields.get("turn_id"))
        side_call = calls.auxiliary_key(fields) if event in plugin.AUXILIARY_EVENTS else None
        # A turn id opens with the session's id, and outlasts the change of id that compaction can bring.
        began_as = turn.rsplit(":", 2)[0] if turn.count(":") >= 2 and not turn.startswith(session) else session
        began_as = label(payload.get("first_session_id")) or began_as
        return self._observe(event, fields, run), Origin(
            session=session,
            former_session=began_as if began_as != session else "",
            subagent="" if event.startswith("subagent_") else label(fields.get("subagent_id")),
            turn=turn if side_call is None else side_call,
            model=label(fields.get("model")) if side_call is None else "",
            project=label(payload.get("cwd")),
            # Both hooks of a side call that names no session must go to the same one.
            identifiers={} if side_call is None or session else {"request_id": side_call},
        )

    def _observe(self, event: str, fields: Json, run: RunInfo) -> list[Observation]:
        child = label(fields.get("child_session_id") or fields.get("child_subagent_id") or fields.get("subagent_id"))
        match event:
            case "on_session_start":
                return [seen.SessionStarted()]
            case "on_session_finalize" | "on_session_reset":
                return [seen.SessionEnded(label(fields.get("reason")) or event.removeprefix("on_session_"))]
            case "pre_llm_call":
                return [self._turn(fields, restated=False)]
            case "post_llm_call":
                return [*calls.quoted(fields), seen.TurnAnswered(as_text(fields.get("assistant_response")))]
            case "on_session_end":
                unfinished = "the turn did not complete" if fields.get("completed") is False else ""
                return [seen.TurnEnded("interrupted" if fields.get("interrupted") else unfinished)]
            case "pre_api_request":
                is_repeated = fields.get("middleware_follows")  # older plugins, and so stored hooks, say this
                call = [] if is_repeated else [calls.announced(fields, run)]
                return [*self._restated_turn(fields), *calls.quoted(fields), *call]
            case plugin.REQUEST_EVENT:
                return [*self._restated_turn(fields), calls.middleware_request(fields, run)]
            case plugin.REPLY_EVENT:
                return [calls.middleware_reply(fields, run)]
            case plugin.TOOL_EVENT:
                return []
            case plugin.BLIND_EVENT:
                return [] if calls.is_routed(fields, run) else [seen.Noted(seen.SIDE_CALLS_UNSEEN, {})]
            case plugin.CODEX_EVENT:
                return [seen.Noted(seen.HANDED_OVER, {})]
            case plugin.SUMMARY_EVENT:
                return [seen.Noted(seen.LAST_CALL, {})]
            case _ if event in plugin.AUXILIARY_EVENTS:
                return calls.auxiliary_observations(event, fields, run)
            case "post_api_request":
                return [calls.succeeded(fields, run)]
            case "api_request_error":
                return [calls.failed(fields, run)]
            case "pre_tool_call":
                return [seen.ToolStarted(_tool_of(fields), string(fields.get("tool_cwd")))]
            case "post_tool_call":
                return [_tool_ended(fields)]
            case "subagent_start" if child:
                goal, alias = string(fields.get("child_goal")), label(fields.get("child_subagent_id"))
                role, aliases = label(fields.get("child_role")), (alias,) if alias else ()
                return [seen.SubagentSeen(child, None, role, goal, (goal.strip(),), aliases, spawned_by_sender=True)]
            case "subagent_stop" if child:
                status = label(fields.get("child_status"))
                error = "" if status in ("", "completed", "ok", "success") else status
                return [seen.SubagentEnded(child, as_text(fields.get("child_summary")), error)]
        noted = seen.Noted(event or "hook", {key: value for key, value in fields.items() if key != "extra" and value})
        if event in plugin.APPROVAL_EVENTS and fields.get("surface") != "smart":  # there, a model decides
            return [noted, seen.PersonAsked(_tool_of(fields), has_answered=event == plugin.APPROVAL_EVENTS[1])]
        return [noted]

    def _restated_turn(self, fields: Json) -> list[seen.TurnStarted]:
        return [self._turn(fields, restated=True)] if fields.get("user_message") else []

    def _turn(self, fields: Json, *, restated: bool) -> seen.TurnStarted:
        prompt = Content().add(fields.get("user_message", fields.get("prompt"))).message("user").text
        # A person may type the review's opening words, but their turn's task is not a fresh UUID.
        is_review = prompt.startswith(_REVIEW) and UUID.fullmatch(label(fields.get("task_id"))) is not None
        injected = prompt.startswith(self.injected_prefixes) and not prompt.startswith(_REVIEW)
        return seen.TurnStarted(prompt, injected, "review" if is_review else "", restated)

    def whole_body(self, payload: Json) -> Json | None:
        fields, event = obj(payload.get("extra")), label(payload.get("hook_event_name"))
        if event == plugin.REQUEST_EVENT:
            return obj(obj(fields.get("request")).get("body"))
        return obj(fields.get("response")) if event == plugin.REPLY_EVENT else None

    def read_traffic(self, headers: Mapping[str, str], request: Request) -> Reading | None:
        if request.tools or len(request.history) != 1 or not request.system:
            return None
        if request.system[0].text.startswith(_NAMES_SESSIONS):
            return [], Origin(agent=self.name, side="title")
        title = _TITLE_REQUEST.match(request.history[0].text)
        if not (title and title[1].strip()):
            return None
        # A cut quote's stand-in would equal no prompt's, so the session is found by timing instead.
        return [], Origin(agent=self.name if title[1] == _CUT_QUOTE else "", side="title", quotes=title[1])

    def outline(self, text: str, stand_in: Callable[[str], str]) -> str:
        if text.startswith(_NAMES_SESSIONS):
            return f"{_NAMES_SESSIONS} {stand_in(text)}"
        if not (title := _TITLE_REQUEST.match(text)):
            return f"{self.signature} {stand_in(text)}" if self.signature in text else ""
        quote = _CUT_QUOTE if len(title[1]) >= _LONGEST_QUOTE else stand_in(title[1])
        return f"User: {quote}\n\nAssistant: {stand_in(text[title.end() :])}"

    def failure(self, tool: ToolRequest, result: Message) -> str:
        if _is_interruption(result.text):
            return INTERRUPTED
        return super().failure(tool, result) or exit_code_failure(result.text)

    def gist_of_result(self, text: str) -> str:
        return super().gist_of_result(text.partition("\n\n[Tool loop ")[0])

    def is_waiting(self, tool: ToolRequest, result: str) -> bool:
        return tool.name == "process" and result.startswith('{"status": "timeout"')

    def spawn(self, tool: ToolRequest) -> Spawn | None:
        if tool.name != "delegate_task":
            return None
        tasks = [tool.arguments, *objects(tool.arguments.get("tasks"))]
        return Spawn(tuple(goal for task in tasks if (goal := string(task.get("goal")).strip())), several=True)


def _tool_of(fields: Json) -> ToolRequest:
    return tool_request(fields, "tool_call_id")


def _tool_ended(fields: Json) -> seen.ToolEnded:
    status, duration = label(fields.get("status")).strip().lower(), count(fields.get("duration_ms"))
    error = "" if status in ("", "ok", "success") else as_text(fields.get("error_message"))[:2000] or status
    result = as_text(fields.get("result"))
    error = INTERRUPTED if status == "cancelled" or (error and _is_interruption(result)) else error
    return seen.ToolEnded(_tool_of(fields), result, error, duration and duration * 1000)


def _is_interruption(result: str) -> bool:
    return result.startswith(_NOT_RUN) or '[Command interrupted]", "exit_code": 130' in result


class HermesAnswers(Answers):
    def refusal(self, request: RawRequest, provider: Provider, words: str) -> LocalResponse:
        """Refuse by a last message, since on an error 0.19.0 goes to its fallback, or marks its keys exhausted.

        A side call gets an error all the same. It offers no tools, and our words would become its result, such as the
        session's title.
        """
        body = parse_object(request.body) or {}
        if not (body.get("tools") and can_render(request.api)):
            return super().refusal(request, provider, words)
        reply = request.api, ReplyParts(words), label(body.get("model")), f"relay{uuid.uuid4().hex}"
        return LocalResponse(200, *written_reply(*reply, is_streamed=bool(body.get("stream"))))

    def must_pass(self, request: RawRequest) -> bool:
        """Let a compaction pass, since with no summary Hermes drops the middle of the conversation all the same."""
        return _COMPACTION in request.body and not (parse_object(request.body) or {}).get("tools")

    def stop(self, words: str) -> Json:
        return {"last_message": words}

    def is_side_call(self, request: Request) -> bool:
        return any(each.role == "user" and each.text.startswith(_OWN_REVIEWS) for each in request.history)

    def tool_to_run(self, hook: Json) -> ToolRequest | None:
        return _tool_of(hook | obj(hook.get("extra"))) if hook.get("hook_event_name") == plugin.TOOL_EVENT else None

    def tool_outcome(self, result: str | None) -> Json:
        return {"run": True} if result is None else {"result": result}

    def denial(self, reason: str) -> Json:
        return {"action": "block", "message": reason}
