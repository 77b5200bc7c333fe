"""What `metadata_only` keeps of Hermes's hooks, which quote the requests and replies of four APIs."""

from relay.apis.chat.codec import CHAT_SHAPE, MESSAGE
from relay.apis.converse.codec import CONVERSE_SHAPE
from relay.apis.fields import PART
from relay.apis.messages.codec import MESSAGES_SHAPE
from relay.apis.responses.codec import ITEM, RESPONSES_SHAPE
from relay.hooks.common.conventions import HOOK_SHAPE
from relay.spec.kept import ERROR, Fields, contents, counts, either, labels

_BODY = either(CHAT_SHAPE, MESSAGES_SHAPE, RESPONSES_SHAPE, CONVERSE_SHAPE, labels("modelId __bedrock_region__"))
_ANY_MESSAGE = _BODY["messages"]
assert isinstance(_ANY_MESSAGE, dict)
_FIELDS: Fields = {
    **HOOK_SHAPE,
    **ERROR,
    **labels("task_id subagent_id tool_call_id platform completed interrupted ended_at error_type status_code"),
    **labels("api_request_id api_call_count api_mode base_url provider response_model finish_reason retry_count"),
    **labels("tool_count child_session_id child_subagent_id child_role child_status"),
    **labels("middleware_follows has_auxiliary_hooks aux_task started_at main_call added_by_relay"),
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
HERMES_SHAPE: Fields = _FIELDS | {"extra": _FIELDS}
