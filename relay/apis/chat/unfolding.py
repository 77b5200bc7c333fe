"""A completion, as chunks again."""

from relay.util.jsonio import Json, obj, objects

LAST_EVENT = b"data: [DONE]\n\n"


def chunks_of(body: Json) -> list[Json]:
    head = {"id": "", "created": 0} | {key: value for key, value in body.items() if key not in ("choices", "usage")}
    head["object"] = "chat.completion.chunk"
    chunks = []
    for index, choice in enumerate(objects(body.get("choices"))):
        delta = {"role": "assistant"} | obj(choice.get("message"))
        if calls := objects(delta.get("tool_calls")):
            delta["tool_calls"] = [call | {"index": number} for number, call in enumerate(calls)]
        chunks.append(head | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]})
        chunks.append(head | {"choices": [{"index": index, "delta": {}, "finish_reason": choice.get("finish_reason")}]})
    return [*chunks, head | {"choices": [], "usage": body["usage"]}] if body.get("usage") else chunks
