"""What `metadata_only` keeps of a Gemini request or reply."""

from relay.apis.shapes import COMMON
from relay.spec.kept import Fields, contents, counts, labels

_CALL = labels("id name toolType") | contents("args response code output")
_PART: Fields = {
    **labels("thought"),
    **contents("text"),
    **dict.fromkeys(("functionCall", "functionResponse", "function_call", "function_response"), _CALL),
    **dict.fromkeys(("toolCall", "toolResponse", "executableCode", "codeExecutionResult"), _CALL),
    **dict.fromkeys(("inlineData", "fileData", "inline_data", "file_data"), labels("mimeType mime_type")),
}
_MESSAGE: Fields = labels("role") | {"parts": _PART}
_FUNCTION = labels("name") | contents("description parameters parametersJsonSchema parameters_json_schema")
_BODY: Fields = {
    **COMMON,
    **labels("modelVersion responseId"),
    **contents("toolConfig cachedContent"),
    **counts("usageMetadata"),
    **dict.fromkeys(("contents", "systemInstruction", "system_instruction"), _MESSAGE),
    "tools": dict.fromkeys(("functionDeclarations", "function_declarations"), _FUNCTION),
    "promptFeedback": labels("blockReason"),
    "candidates": {**labels("index finishReason"), "content": _MESSAGE, "groundingMetadata": {"webSearchQueries": {}}},
}
GEMINI_SHAPE: Fields = {**_BODY, **labels("traceId"), "request": _BODY, "response": _BODY}  # as Code Assist wraps them
