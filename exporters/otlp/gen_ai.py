"""Gives spans the names and attributes of OpenTelemetry's GenAI conventions."""

from relay.exporters.otlp import spans
from relay.exporters.otlp.spans import API_MAKERS, Attributes, OtlpSpan, is_at_vertex, named_provider
from relay.exporters.shared import role_of, sent
from relay.model.messages import Media, Message, Reply, text_message
from relay.model.spans import Compaction, ModelCall, Span, Subagent, Task, ToolCall, Turn
from relay.model.trace import Trace
from relay.net.addresses import host_and_port
from relay.util.jsonio import Json, as_text, count, obj, present
from relay.util.structs import replace

_OPERATIONS = {  # by API; any other is a chat
    "completions": "text_completion",
    "embeddings": "embeddings",
    "gemini": "generate_content",
    "images": "generate_content",
}
_PROVIDERS = {
    "aws": "aws.bedrock",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_SETTINGS_TABLES = ("generationConfig", "inferenceConfig")  # where some APIs keep the parameters below
_WHOLE_PARAMETERS = {
    "max_tokens": ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens"),
    "seed": ("seed",),
}
_REAL_PARAMETERS = {
    "temperature": ("temperature",),
    "top_p": ("top_p", "topP"),
    "frequency_penalty": ("frequency_penalty", "frequencyPenalty"),
    "presence_penalty": ("presence_penalty", "presencePenalty"),
}


def message_of(message: Message, role: str) -> Json:
    return {"role": role, "parts": parts_of(message)}


def parts_of(message: Message) -> list[Json]:
    media = [_media_part(item) for item in message.media]
    if message.role == "tool":
        return [{"type": "tool_call_response", "id": message.tool_id, "response": message.text}, *media]
    words = {"reasoning": message.reasoning, "text": message.text}
    parts: list[Json] = [{"type": kind, "content": content} for kind, content in words.items() if content]
    for tool in message.tool_requests:
        parts.append({"type": "tool_call", "id": tool.id, "name": tool.name, "arguments": tool.arguments})
    return parts + media


def _media_part(item: Media) -> Json:
    if item.kind != "image" or not (item.data or item.url):  # as in the other formats, it stays in the store
        return {"type": "text", "content": item.caption}
    source = {"type": "blob", "content": item.data} if item.data else {"type": "uri", "uri": item.url}
    return source | present({"modality": "image", "mime_type": item.media_type})


def finish_reason_of(reply: Reply, *, has_failed: bool) -> str:
    """Return why the reply ended in the conventions' words, whatever the provider's were."""
    if has_failed:
        return "error"
    if reply.refused:
        return "content_filter"
    if reply.is_capped:
        return "length"
    awaits_tools = any(not tool.run_by_provider for tool in reply.message.tool_requests)
    return "tool_call" if awaits_tools else "stop"


def span_of(trace: Trace, span: Span, *, full_payloads: bool) -> OtlpSpan:
    if isinstance(span, ModelCall):
        operation = _OPERATIONS.get(span.request.api, "chat")
        name, attributes = f"{operation} {span.request.model or span.model}", _call(span, full_payloads)
    elif isinstance(span, ToolCall):
        operation = "execute_tool"
        name, attributes = f"{operation} {span.name}", _tool(span)
    elif isinstance(span, Turn | Subagent):
        operation, agent = "invoke_agent", trace.agent if isinstance(span, Turn) else span.name
        name, attributes = f"{operation} {agent}", _task(span, agent)
    else:  # the conventions have no operation for a side call's wrapper or a compaction
        operation = ""
        name, attributes = spans.task_name(trace, span), _task(span, "")
    common = {"gen_ai.operation.name": operation, "gen_ai.conversation.id": trace.id, "error.type": _error_type(span)}
    built = spans.assembled(trace, span, name, [*common.items(), *attributes])
    return replace(built, is_client=isinstance(span, ModelCall))


def _error_type(span: Span) -> str:
    if not span.error:
        return ""
    return str(span.reply.status) if isinstance(span, ModelCall) and span.is_refused else "_OTHER"


def _task(span: Span, agent: str) -> Attributes:
    yield "gen_ai.agent.name", agent
    yield "relay.metadata", as_text(spans.task_metadata(span) or None)
    answer = span.summary if isinstance(span, Compaction) else ""
    if isinstance(span, Task):
        answer = span.answer
        if span.prompt and not span.side:
            yield "gen_ai.input.messages", as_text([message_of(span.prompt, role_of(span.prompt, is_side=False))])
    if answer:
        message = message_of(text_message("assistant", answer), "assistant")
        yield "gen_ai.output.messages", as_text([message | {"finish_reason": "error" if span.error else "stop"}])


def _tool(tool: ToolCall) -> Attributes:
    yield "gen_ai.tool.name", tool.name
    yield "gen_ai.tool.call.id", tool.request.id
    yield "gen_ai.tool.type", "extension" if tool.request.run_by_provider else "function"
    yield "relay.metadata", as_text(tool.metadata or None)
    yield "gen_ai.tool.call.arguments", as_text(tool.request.arguments)
    yield "gen_ai.tool.call.result", tool.result.captioned if tool.result else None


def _call(call: ModelCall, full_payloads: bool) -> Attributes:
    request, reply, usage = call.request, call.reply, call.reply.usage
    yield "gen_ai.provider.name", _provider(call)
    yield "gen_ai.request.model", request.model or call.model
    yield "gen_ai.response.model", reply.model
    yield "gen_ai.response.id", reply.id
    yield "gen_ai.response.finish_reasons", [reply.finish_reason] if reply.finish_reason else None
    yield "gen_ai.usage.input_tokens", usage.prompt
    yield "gen_ai.usage.output_tokens", usage.completion
    yield "gen_ai.usage.cache_read.input_tokens", usage.cache_read
    yield "gen_ai.usage.cache_write.input_tokens", usage.cache_write
    yield "gen_ai.usage.cache_creation.input_tokens", usage.cache_write  # its earlier name, which backends still read
    yield "gen_ai.usage.reasoning.output_tokens", usage.reasoning
    if call.cost:
        yield "gen_ai.usage.cost", float(call.cost.total)  # the conventions have no cost; Langfuse reads this
    if call.first_token_at is not None:
        yield "gen_ai.response.time_to_first_chunk", (call.first_token_at - call.started) / 1e6
    if server := host_and_port(call.upstream):
        yield "server.address", server[0]
        yield "server.port", server[1]
    yield "gen_ai.request.stream", request.streamed or None
    yield from _parameters(request.parameters)
    yield from _content(call, full_payloads)


def _provider(call: ModelCall) -> str:
    if call.request.seller == "aws":
        return "aws.bedrock"
    if is_at_vertex(call):
        return "gcp.vertex_ai"
    provider = named_provider(call) or API_MAKERS.get(call.request.api, "unknown")
    return _PROVIDERS.get(provider, provider)


def _parameters(parameters: Json) -> Attributes:
    given = dict(parameters)
    for table in _SETTINGS_TABLES:
        given |= obj(parameters.get(table))
    numbers = {key: value for key, value in given.items() if count(value) is not None or isinstance(value, float)}
    for name, spellings in _WHOLE_PARAMETERS.items():
        yield f"gen_ai.request.{name}", next((count(numbers[key]) for key in spellings if key in numbers), None)
    for name, spellings in _REAL_PARAMETERS.items():
        yield f"gen_ai.request.{name}", next((float(numbers[key]) for key in spellings if key in numbers), None)


def _content(call: ModelCall, full_payloads: bool) -> Attributes:
    messages, tools = sent(call.request, call.input, full=full_payloads)
    yield "relay.metadata", as_text(spans.call_metadata(call, len(messages)))
    system_count = len(call.request.system if full_payloads else call.input.system)
    instructions = [part for message in messages[:system_count] for part in parts_of(message)]
    yield "gen_ai.system_instructions", as_text(instructions or None)
    history = messages[system_count:] or call.request.history[-1:]
    inputs = [message_of(message, role_of(message, is_side=bool(call.side))) for message in history]
    yield "gen_ai.input.messages", as_text(inputs or None)
    output = message_of(call.reply.message, "assistant")
    if output["parts"]:
        finish_reason = finish_reason_of(call.reply, has_failed=bool(call.error))
        yield "gen_ai.output.messages", as_text([output | {"finish_reason": finish_reason}])
    definitions = [{"type": "function"} | tool.as_function()["function"] for tool in tools]
    yield "gen_ai.tool.definitions", as_text(definitions or None)
