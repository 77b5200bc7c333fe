"""The benchmark's requests and replies. Each call has a numbered question and answer, so a recording can be audited."""

import functools
import json
import random

PATHS = {"messages": "/v1/messages", "chat": "/v1/chat/completions", "responses": "/v1/responses"}
_WORDS = [
    "def",
    "return",
    "self.value",
    '"quoted"',
    "naïve",
    "→",
    "import",
    "the",
    "error:",
    "\n   ",
    "path/to/file.py",
]
_MODELS = {"messages": b"claude-sonnet-4-5", "chat": b"gpt-4o", "responses": b"gpt-5"}


def dumps(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def prose(size, seed):
    words = random.Random(seed).choices(_WORDS, k=size // 7)
    return " ".join(f"{word}{index % 97}" for index, word in enumerate(words))[:size]


def tool_round(number, size, api="messages"):
    """A tool call and its result, as JSON without the brackets. The result's text comes last."""
    call_id, name, arguments, text = (
        f"toolu_{number}",
        f"tool_{number % 30}",
        {"arg_0": f"src/{number}.py"},
        prose(size, number),
    )
    function = {"name": name, "arguments": json.dumps(arguments)}
    pair = {
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": call_id, "name": name, "input": arguments}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": text}]},
        ],
        "chat": [
            {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": call_id, "content": text},
        ],
        "responses": [
            {"type": "function_call", "call_id": call_id} | function,
            {"type": "function_call_output", "call_id": call_id, "output": text},
        ],
    }[api]
    return dumps(pair)[1:-1]


@functools.cache
def tools(api):
    schema = {
        "type": "object",
        "properties": {f"arg_{n}": {"type": "string", "description": prose(60, n)} for n in range(5)},
    }
    named = [{"name": f"tool_{n}", "description": prose(800, n)} for n in range(30)]
    if api == "messages":
        return dumps([each | {"input_schema": schema} for each in named])
    functions = [each | {"parameters": schema} for each in named]
    return dumps([{"type": "function"} | ({"function": each} if api == "chat" else each) for each in functions])


def question(number, history=None, api="messages"):
    """With a history, the question sits in the last tool result, and is gone from the next request."""
    head = b'{"model":"%s","max_tokens":4096,' % _MODELS[api]
    if not history:
        return head + b'"messages":[{"role":"user","content":"ASK%06dZ"}]}' % number
    start, _, end = b",".join([b'{"role":"user","content":"Fix the build."}', *history]).rpartition(b'"')
    field = b"input" if api == "responses" else b"messages"
    return head + b'"stream":true,"tools":%s,"%s":[%s ASK%06dZ"%s]}' % (tools(api), field, start, number, end)


def _event(kind, **fields):
    return b"event: %s\ndata: %s\n\n" % (kind.encode(), dumps({"type": kind, **fields}))


def _chat_chunk(delta, finish_reason=None, **fields):
    choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
    return b"data: %s\n\n" % dumps(
        {"id": "c", "object": "chat.completion.chunk", "model": "gpt-4o", "choices": choices, **fields}
    )


@functools.lru_cache(4096)
def _delta(api, text):
    if api == "chat":
        return _chat_chunk({"content": text})
    if api == "responses":
        return _event("response.output_text.delta", item_id="m", output_index=0, content_index=0, delta=text)
    return _event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})


def answer_texts(number, events):
    """The answer is split over two events."""
    return ["AN", f"S{number:06d}Z ", *(f"wörd {index} " for index in range(events - 7))]


def answer(number, events, api="messages"):
    usage = {"input_tokens": 1000, "output_tokens": max(events, 1)}
    head = {"id": f"reply_{number}", "model": _MODELS[api].decode()}
    message = head | {"type": "message", "role": "assistant", "content": [], "stop_reason": None, "usage": usage}
    if not events:
        return [
            dumps(message | {"content": [{"type": "text", "text": f"ANS{number:06d}Z"}], "stop_reason": "end_turn"})
        ]
    texts = answer_texts(number, events)
    deltas = [_delta(api, text) for text in texts]
    if api == "chat":
        counts = {"prompt_tokens": 1000, "completion_tokens": events, "total_tokens": 1000 + events}
        return [_chat_chunk({"role": "assistant"}), *deltas, _chat_chunk({}, "stop", usage=counts), b"data: [DONE]\n\n"]
    if api == "responses":
        item = {"id": "m", "type": "message", "role": "assistant", "content": []}
        done = item | {"content": [{"type": "output_text", "text": "".join(texts)}]}
        return [
            _event("response.created", response=head | {"status": "in_progress", "output": []}),
            _event("response.output_item.added", output_index=0, item=item),
            *deltas,
            _event("response.output_item.done", output_index=0, item=done),
            _event("response.completed", response=head | {"status": "completed", "output": [done], "usage": usage}),
        ]
    return [
        _event("message_start", message=message),
        _event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        *deltas,
        _event("content_block_stop", index=0),
        _event("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": events}),
        _event("message_stop"),
    ]
