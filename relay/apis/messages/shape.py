"""What `metadata_only` keeps of a Messages request or reply."""

from relay.apis.shapes import COMMON, MARKER, PART, TOOL
from relay.spec.kept import Fields, contents, labels

_BLOCK: Fields = {
    **PART,
    **labels("type id name tool_use_id is_error"),
    **contents("input encrypted_content"),
    "content": PART,
    "from": labels("model"),
    "to": labels("model"),
    "trigger": labels("category"),
}
MESSAGES_SHAPE: Fields = {
    **COMMON,
    **MARKER,
    **labels("role stop_reason speed inference_geo anthropic_version"),
    **contents("tool_choice output_format"),
    "thread": labels("type previous_message_id"),
    "thinking": labels("type budget_tokens"),
    "output_config": labels("effort") | contents("format"),
    "stop_details": labels("type category"),
    "diagnostics": {"cache_miss_reason": labels("type cache_missed_input_tokens")},
    "system": PART,
    "messages": labels("role") | {"content": _BLOCK},
    "content": _BLOCK,
    "tools": TOOL,
}
