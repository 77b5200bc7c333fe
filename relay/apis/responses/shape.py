"""What `metadata_only` keeps of a Responses request or reply."""

from relay.apis.shapes import COMMON, OPENAI_CACHING, PART, TOOL
from relay.spec.kept import Fields, Keep, contents, counts, labels

ITEM: Fields = {
    **labels("type id call_id role name namespace status execution"),
    **contents("arguments input result results outputs error encrypted_content"),
    **dict.fromkeys(("content", "summary", "output"), PART),
    "action": labels("type"),
    "environment": labels("type"),
    "tools": TOOL,
}
RESPONSES_SHAPE: Fields = {
    **COMMON,
    **OPENAI_CACHING,
    **labels("status background store max_output_tokens previous_response_id"),
    **contents("instructions tool_choice"),
    **counts("tool_usage"),
    "conversation": Keep.COUNTS,  # an id, alone or in an object
    "reasoning": labels("effort summary"),
    "text": labels("verbosity") | contents("format"),
    "incomplete_details": labels("reason"),
    "input": ITEM,
    "output": ITEM,
    "tools": TOOL,
}
