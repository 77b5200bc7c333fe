"""OpenAI, and whoever speaks its APIs."""

from collections.abc import Mapping

from relay.apis.vendors import PROVIDERS, issuer_of
from relay.net.addresses import has_version, join
from relay.spec.api import Provider
from relay.spec.kept import Kept
from relay.util.jsonio import Json

_CHATGPT = "https://chatgpt.com/backend-api/codex"
_USER_AGENTS = ("OpenAI/", "AsyncOpenAI/", "Agents/")  # of its SDKs
_ERROR_TYPES = {413: "request_too_large", 502: "api_error", 504: "timeout_error"}

KEPT_BY_OPENAI = Kept(
    headers=("openai-beta", "openai-processing-ms", "x-should-retry", "x-stainless-"),
    query=("api-version",),
)


class OpenAi(Provider):
    name = "openai"
    default_url = "https://api.openai.com/v1"
    calls = "Chat Completions and Responses calls"
    client_variable = "OPENAI_BASE_URL"
    hosts = ("api.openai.com", "chatgpt.com")
    other_hosts = (
        "*.api.openai.com",
        "*.cognitiveservices.azure.com",
        "*.openai.azure.com",
        "*.services.ai.azure.com",
        "ai-gateway.vercel.sh",
        "api.*.githubcopilot.com",
        "api.actual.inc",
        "api.arcee.ai",
        "api.cerebras.ai",
        "api.deepinfra.com",
        "api.deepseek.com",
        "api.fireworks.ai",
        "api.githubcopilot.com",
        "api.gmi-serving.com",
        "api.groq.com",
        "api.kilo.ai",
        "api.kimi.com",
        "api.minimax.io",
        "api.minimaxi.com",
        "api.mistral.ai",
        "api.moonshot.ai",
        "api.moonshot.cn",
        "api.novita.ai",
        "api.perplexity.ai",
        "api.stepfun.ai",
        "api.stepfun.com",
        "api.together.xyz",
        "api.tokenfactory.nebius.com",
        "api.upstage.ai",
        "api.x.ai",
        "api.xiaomimimo.com",
        "api.z.ai",
        "coding-intl.dashscope.aliyuncs.com",
        "dashscope-intl.aliyuncs.com",
        "dashscope.aliyuncs.com",
        "inference-api.nousresearch.com",
        "integrate.api.nvidia.com",
        "ollama.com",
        "open.bigmodel.cn",
        "opencode.ai",
        "openrouter.ai",
        "portal.qwen.ai",
        "router.huggingface.co",
        "tokenhub.tencentmaas.com",
    )
    rival_variables = (
        "OPENAI_API_BASE",
        "OPENAI_API_BASE_URL",
        "AZURE_OPENAI_ENDPOINT",
        "AZURE_OPENAI_BASE_URL",
        "AZURE_OPENAI_API_KEY",
        "AZURE_OPENAI_AD_TOKEN",
        "OPENAI_API_VERSION",
    )
    credential_headers = ("authorization",)

    def error_body(self, status: int, message: str) -> Json:
        kind = _ERROR_TYPES.get(status, "invalid_request_error")
        return {"error": {"type": kind, "message": message, "param": None, "code": None}}

    def is_asked(self, path: str, headers: Mapping[str, str]) -> bool:
        if "anthropic-version" in headers:
            return False
        key = headers.get("authorization", "").removeprefix("Bearer ")
        return headers.get("user-agent", "").startswith(_USER_AGENTS) or issuer_of(key) == PROVIDERS[self.name]

    def base_for(self, base: str, headers: Mapping[str, str]) -> str:
        is_login = "chatgpt-account-id" in headers  # which is not meant for the API's host
        return _CHATGPT if is_login and base == self.default_url else base

    def url_for(self, base: str, target: str) -> str:
        is_chatgpt = base.partition("?")[0].rstrip("/") == _CHATGPT
        return join(base, target, replaces_v1=is_chatgpt or has_version(base))

    def client_url(self, gateway_url: str, upstream: str | None, own: str | None) -> str:
        if own and own == upstream and not has_version(own):
            return gateway_url
        return f"{gateway_url}/v1"


OPENAI = OpenAi()
