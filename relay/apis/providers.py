"""Describes the three providers that have an upstream: OpenAI, Anthropic and Google."""

import re
from collections.abc import Mapping

from relay.apis.vendors import PROVIDERS, issuer_of
from relay.net.addresses import has_version, join
from relay.spec.api import Provider
from relay.util.jsonio import Json

_CHATGPT = "https://chatgpt.com/backend-api/codex"
_OPENAI_USER_AGENTS = ("OpenAI/", "AsyncOpenAI/", "Agents/")  # of its SDKs
_OPENAI_ERRORS = {413: "request_too_large", 502: "api_error", 504: "timeout_error"}

_ANTHROPIC_ERRORS = {402: "billing_error", 413: "request_too_large", 502: "api_error", 504: "timeout_error"}

_GEMINI_PATH = re.compile(r"^/upload/v1|^/v1(?:alpha|beta)\d*/|/(?:models|tunedModels|endpoints)/[^:]+:[a-z]\w+$")
_GEMINI_STATUSES = {502: "UNAVAILABLE", 504: "DEADLINE_EXCEEDED"}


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
        kind = _OPENAI_ERRORS.get(status, "invalid_request_error")
        return {"error": {"type": kind, "message": message, "param": None, "code": None}}

    def is_asked(self, path: str, headers: Mapping[str, str]) -> bool:
        if "anthropic-version" in headers:
            return False
        key = headers.get("authorization", "").removeprefix("Bearer ")
        return headers.get("user-agent", "").startswith(_OPENAI_USER_AGENTS) or issuer_of(key) == PROVIDERS[self.name]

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


class Anthropic(Provider):
    name = "anthropic"
    default_url = "https://api.anthropic.com"
    calls = "Anthropic's Messages calls"
    client_variable = "ANTHROPIC_BASE_URL"
    hosts = ("api.anthropic.com",)
    other_hosts = (
        "aws-external-anthropic.*.api.aws",
        "bedrock-mantle.*.api.aws",
        "*.services.ai.azure.com",
        "api.lkeap.cloud.tencent.com",
    )
    rival_variables = ("ANTHROPIC_API_BASE", "ANTHROPIC_API_URL")
    credential_headers = ("authorization", "x-api-key")
    path_prefix = "/anthropic"  # Hermes only sends Messages to a loopback base URL that ends like this

    def error_body(self, status: int, message: str) -> Json:
        kind = _ANTHROPIC_ERRORS.get(status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def owns_path(self, path: str) -> bool:
        return path.startswith("/v1/messages")

    def url_for(self, base: str, target: str) -> str:
        """Drop a doubled /v1. OpenCode needs a base URL that ends in it, and the SDKs in its tools add their own."""
        return super().url_for(base, target.removeprefix("/v1") if target.startswith("/v1/v1/") else target)

    def issued_key(self, headers: Mapping[str, str]) -> bool:
        return headers.get("authorization", "").startswith("Bearer sk-ant-")

    def is_asked(self, path: str, headers: Mapping[str, str]) -> bool:
        return "anthropic-version" in headers or "anthropic-beta" in headers or path == "/api/hello"

    def needs_no_key(self, url: str, headers: Mapping[str, str]) -> bool:
        """The SDKs trade a workload's identity or a login's refresh token for a key at their base URL."""
        return url.endswith("/v1/oauth/token") and "anthropic-beta" in headers


ANTHROPIC = Anthropic()


class Gemini(Provider):
    name = "gemini"
    default_url = "https://generativelanguage.googleapis.com"
    calls = "Gemini calls"
    client_variable = "GOOGLE_GEMINI_BASE_URL"
    hosts = ("generativelanguage.googleapis.com",)
    other_hosts = (
        "aiplatform.googleapis.com",
        "*-aiplatform.googleapis.com",
        "aiplatform.*.rep.googleapis.com",
        "cloudcode-pa.googleapis.com",
    )
    rival_variables = ("GEMINI_API_BASE", "GOOGLE_VERTEX_BASE_URL")
    credential_headers = ("x-goog-api-key",)
    shares_traffic = True

    def error_body(self, status: int, message: str) -> Json:
        return {
            "error": {"code": status, "message": message, "status": _GEMINI_STATUSES.get(status, "INVALID_ARGUMENT")}
        }

    def owns_path(self, path: str) -> bool:
        return _GEMINI_PATH.search(path) is not None

    def is_asked(self, path: str, headers: Mapping[str, str]) -> bool:
        return "x-goog-api-key" in headers

    def needs_no_key(self, url: str, headers: Mapping[str, str]) -> bool:
        """A file's bytes go to a URL that Google gave in answer to a request with a key."""
        return "x-goog-upload-command" in headers and "upload_id=" in url

    def client_url(self, gateway_url: str, upstream: str | None, own: str | None) -> str:
        """Return our URL only if asked to: with it, Google's SDK also sends its WebSockets there, over TLS."""
        return gateway_url if upstream else ""


GEMINI = Gemini()
