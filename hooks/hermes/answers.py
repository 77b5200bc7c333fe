"""How Hermes is stopped: by a last message. On an error, 0.19.0 goes to its fallback, or marks its keys exhausted."""

import uuid

from relay.apis.replies import ReplyParts, can_render, streamed_reply, whole_reply
from relay.hooks.hermes.adapter import REVIEW, tool_of
from relay.hooks.hermes.plugin import TOOL_EVENT
from relay.model.messages import Request, ToolRequest
from relay.model.raw import RawRequest
from relay.spec.adapter import Answer, Answers
from relay.spec.api import Provider
from relay.util.jsonio import Json, dumps, label, obj, parse_object

_COMPACTION = b"You are a summarization agent"

# A person may type the first words too.
_OWN_REVIEWS = tuple(f"{REVIEW} and {aim}" for aim in ("consider saving", "update the skill", "update two things"))


class HermesAnswers(Answers):
    def refusal(self, request: RawRequest, provider: Provider, words: str) -> Answer:
        """A side call offers no tools, and our words would become its result, such as the session's title."""
        body = parse_object(request.body) or {}
        if not (body.get("tools") and can_render(request.api)):
            return super().refusal(request, provider, words)
        reply = request.api, ReplyParts(words), label(body.get("model")), f"relay{uuid.uuid4().hex}"
        if body.get("stream"):
            return Answer(200, streamed_reply(*reply), "text/event-stream")
        return Answer(200, dumps(whole_reply(*reply)))

    def must_pass(self, request: RawRequest) -> bool:
        """With no summary, Hermes drops the middle of the conversation all the same."""
        return _COMPACTION in request.body and not (parse_object(request.body) or {}).get("tools")

    def stop(self, words: str) -> Json:
        return {"last_message": words}

    def is_side_call(self, request: Request) -> bool:
        return any(each.role == "user" and each.text.startswith(_OWN_REVIEWS) for each in request.history)

    def tool_to_run(self, hook: Json) -> ToolRequest | None:
        return tool_of(hook | obj(hook.get("extra"))) if hook.get("hook_event_name") == TOOL_EVENT else None

    def tool_outcome(self, result: str | None) -> Json:
        return {"run": True} if result is None else {"result": result}

    def denial(self, reason: str) -> Json:
        return {"action": "block", "message": reason}
