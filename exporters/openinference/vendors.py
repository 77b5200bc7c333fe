"""Whose API a model call used, by the names that the two span conventions have for it."""

from relay.model.spans import ModelCall
from relay.net.addresses import host_and_port

_API_MAKERS = {
    **dict.fromkeys(("chat", "responses", "completions", "embeddings", "images"), "openai"),
    "messages": "anthropic",
    "gemini": "gemini",
    "converse": "aws",
    "invoke": "aws",
}
_SYSTEMS = {"gemini": "google", "aws": "amazon"}
_GEN_AI_PROVIDERS = {
    "aws": "aws.bedrock",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}


def named_provider(call: ModelCall) -> str:
    """The one that the agent or the host names, if either does."""
    return call.vendor if call.provider in ("", "custom") else call.provider


def llm_system(call: ModelCall) -> str:
    """OpenInference requires one. At a stranger's host it is the API's maker, as the vendors' own clients report."""
    maker = call.vendor or _API_MAKERS.get(call.request.api) or named_provider(call) or "unknown"
    if maker == "gemini" and _is_at_vertex(call):
        return "vertexai"
    return _SYSTEMS.get(maker, maker)


def gen_ai_provider(call: ModelCall) -> str:
    if call.request.seller == "aws":
        return "aws.bedrock"
    if _is_at_vertex(call):
        return "gcp.vertex_ai"
    provider = named_provider(call) or _API_MAKERS.get(call.request.api, "unknown")
    return _GEN_AI_PROVIDERS.get(provider, provider)


def _is_at_vertex(call: ModelCall) -> bool:
    host, _ = host_and_port(call.upstream) or ("", 0)
    return host.endswith("aiplatform.googleapis.com") or bool(call.request.seller == "google" and call.request.region)
