"""What `metadata_only` keeps of a Converse request or reply."""

from relay.apis.shapes import COMMON
from relay.spec.kept import Fields, contents, labels

_POINT: Fields = {"cachePoint": labels("type ttl")}
_PLAIN: Fields = contents("text json") | dict.fromkeys(("image", "document", "video", "audio"), labels("format"))
_BLOCK: Fields = {
    **_PLAIN,
    **_POINT,
    "reasoningContent": {"reasoningText": contents("text")},
    "toolUse": labels("toolUseId name type") | contents("input"),
    "toolResult": labels("toolUseId status") | {"content": _PLAIN},
}
_MESSAGE: Fields = labels("role") | {"content": _BLOCK}
_TOOL: Fields = labels("name") | contents("description") | {"inputSchema": contents("json")}
CONVERSE_SHAPE: Fields = {
    **COMMON,
    **labels("stopReason"),
    **contents("additionalModelRequestFields outputConfig"),
    "serviceTier": labels("type"),
    "performanceConfig": labels("latency"),
    "system": _BLOCK,
    "messages": _MESSAGE,
    "output": {"message": _MESSAGE},
    "toolConfig": contents("toolChoice") | {"tools": _POINT | {"toolSpec": _TOOL, "systemTool": _TOOL}},
}
