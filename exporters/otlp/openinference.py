"""Gives spans the names and attributes of OpenInference."""

from collections.abc import Iterator, Sequence

from relay.exporters.otlp import spans
from relay.exporters.otlp.spans import API_MAKERS, Attributes, OtlpSpan, is_at_vertex, named_provider
from relay.exporters.shared import chat_message, role_of, sent
from relay.model.messages import Message
from relay.model.spans import Compaction, DecisionMark, ModelCall, Span, Subagent, Task, ToolCall, Turn
from relay.model.trace import Trace
from relay.model.usage import Usage
from relay.util.clock import timestamp
from relay.util.jsonio import Json, as_text, present

_SYSTEMS = {"gemini": "google", "aws": "amazon"}
_INPUT_CHARACTERS = 1 << 19
_SHORTEST_PREVIEW = 2000


def _system(call: ModelCall) -> str:
    """Return the vendor. At an unknown host that is the API's maker, as the vendors' own clients report."""
    maker = call.vendor or API_MAKERS.get(call.request.api) or named_provider(call) or "unknown"
    if maker == "gemini" and is_at_vertex(call):
        return "vertexai"
    return _SYSTEMS.get(maker, maker)


def span_of(trace: Trace, span: Span, *, full_payloads: bool) -> OtlpSpan:
    if isinstance(span, ModelCall):
        return spans.assembled(trace, span, span.model, _call(span, full_payloads))
    if isinstance(span, ToolCall):
        return spans.assembled(trace, span, span.name, _tool(span))
    return spans.assembled(trace, span, spans.task_name(trace, span), _task(trace, span))


def _value(direction: str, text: str, mime_type: str = "text/plain") -> Attributes:
    if text:
        yield f"{direction}.value", text
        yield f"{direction}.mime_type", mime_type


def _task(trace: Trace, span: Span) -> Attributes:
    is_agent = isinstance(span, Turn | Subagent)
    yield "openinference.span.kind", "AGENT" if is_agent else "GUARDRAIL" if isinstance(span, DecisionMark) else "CHAIN"
    yield "agent.name", (trace.agent if isinstance(span, Turn) else span.name) if is_agent else None
    if isinstance(span, Compaction):
        yield from _value("output", span.summary)
    elif isinstance(span, Task):
        prompt = span.prompt
        # Phoenix shows a root span's input as what the user said.
        notice = "[from the agent's harness, not the user]\n" if prompt and prompt.injected else ""
        yield from _value("input", notice + prompt.captioned if prompt and not span.side else "")
        yield from _value("output", span.answer)
    yield "metadata", as_text(spans.task_metadata(span))


def _tool(tool: ToolCall) -> Attributes:
    yield "openinference.span.kind", "TOOL"
    yield "tool.name", tool.name
    yield "tool.id", tool.request.id
    yield from _value("input", as_text(tool.request.arguments), "application/json")
    result = tool.result.captioned if tool.result else ""
    is_json = result.startswith('{"') and result.endswith("}")
    yield from _value("output", result, "application/json" if is_json else "text/plain")
    yield "metadata", as_text(tool.metadata)


def _call(call: ModelCall, full_payloads: bool) -> Attributes:
    request, reply, usage = call.request, call.reply, call.reply.usage
    yield "openinference.span.kind", "LLM"
    yield "llm.model_name", call.model
    yield "llm.system", _system(call)
    yield "llm.provider", named_provider(call)
    yield "llm.finish_reason", reply.finish_reason
    yield "llm.token_count.prompt", usage.prompt
    yield "llm.token_count.completion", usage.completion
    if usage.prompt is not None and usage.completion is not None:
        yield "llm.token_count.total", usage.prompt + usage.completion
    yield "llm.token_count.prompt_details.cache_read", usage.cache_read
    yield "llm.token_count.prompt_details.cache_write", usage.cache_write
    yield "llm.token_count.completion_details.reasoning", usage.reasoning
    if call.cost:
        yield "llm.cost.prompt", call.cost.prompt
        yield "llm.cost.completion", call.cost.completion
        yield "llm.cost.total", call.cost.total
    messages, tools = sent(request, call.input, full=full_payloads)
    reasoning = present({"reasoning": reply.message.reasoning})
    yield "metadata", as_text(spans.call_metadata(call, len(messages)) | reasoning)
    yield "llm.invocation_parameters", as_text(request.parameters or None)
    yield from _for_langfuse(call)
    yield from _value("input", _chat(messages or request.history[-1:], is_side=bool(call.side)), "application/json")
    if reply.message.tool_requests:
        yield from _value("output", as_text(chat_message(reply.message, "assistant")), "application/json")
    else:
        yield from _value("output", reply.message.captioned)
    yield from _messages("llm.input_messages", messages, is_side=bool(call.side))
    if reply.message.captioned or reply.message.tool_requests:
        yield from _messages("llm.output_messages", [reply.message], is_side=False)
    for index, tool in enumerate(tools):
        yield f"llm.tools.{index}.tool.json_schema", as_text(tool.as_function())


def _chat(messages: Sequence[Message], *, is_side: bool) -> str:
    """Return the messages as the JSON that Langfuse shows. It repeats other attributes, so a huge one is shortened."""
    chat = [chat_message(message, role_of(message, is_side=is_side)) for message in messages]
    if sum(len(each["content"]) for each in chat) > _INPUT_CHARACTERS:
        share = max(_INPUT_CHARACTERS // len(chat), _SHORTEST_PREVIEW)
        for each in chat:
            if len(each["content"]) > share:
                each["content"] = f"{each['content'][:share]}… [llm.input_messages has the rest]"
    return as_text(chat or None)


def _messages(prefix: str, messages: Sequence[Message], *, is_side: bool) -> Attributes:
    for index, message in enumerate(messages):
        at = f"{prefix}.{index}.message"
        yield f"{at}.role", role_of(message, is_side=is_side)
        yield f"{at}.tool_call_id", message.tool_id
        if images := [item for item in message.media if item.kind == "image"]:
            yield f"{at}.contents.0.message_content.type", "text"
            yield f"{at}.contents.0.message_content.text", message.captioned
            for number, image in enumerate(images, 1):
                url = image.url or f"data:{image.media_type};base64,{image.data}"
                yield f"{at}.contents.{number}.message_content.type", "image"
                yield f"{at}.contents.{number}.message_content.image.image.url", url
        else:
            yield f"{at}.content", message.captioned
        for number, tool in enumerate(message.tool_requests):
            yield f"{at}.tool_calls.{number}.tool_call.id", tool.id
            yield f"{at}.tool_calls.{number}.tool_call.function.name", tool.name
            yield f"{at}.tool_calls.{number}.tool_call.function.arguments", as_text(tool.arguments)


def _for_langfuse(call: ModelCall) -> Iterator[tuple[str, str]]:
    """Yield what Langfuse does not take from the OpenInference attributes, under its own names."""
    yield "langfuse.observation.usage_details", as_text(_usage(call.reply.usage) or None)
    if cost := call.cost:
        dollars = present({"input": cost.prompt, "output": cost.completion, "total": cost.total})
        yield "langfuse.observation.cost_details", as_text(dollars)
    if call.first_token_at is not None:
        yield "langfuse.observation.completion_start_time", timestamp(call.first_token_at)


def _usage(usage: Usage) -> Json:
    """Return the token counts for Langfuse. It adds them up, so no token may stand in two."""
    counts = {
        "input": _without(usage.prompt, usage.cache_read, usage.cache_write),
        "input_cached_tokens": usage.cache_read,
        "input_cache_creation": usage.cache_write,
        "output": _without(usage.completion, usage.reasoning),
        "output_reasoning_tokens": usage.reasoning,
    }
    return present(counts)


def _without(whole: int | None, *parts: int | None) -> int | None:
    return None if whole is None else max(0, whole - sum(part or 0 for part in parts))
