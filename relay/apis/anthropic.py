"""Anthropic, and whoever speaks its API."""

from collections.abc import Mapping

from relay.spec.api import Provider
from relay.util.jsonio import Json

_ERROR_TYPES = {402: "billing_error", 413: "request_too_large", 502: "api_error", 504: "timeout_error"}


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
        kind = _ERROR_TYPES.get(status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def owns_path(self, path: str) -> bool:
        return path.startswith("/v1/messages")

    def url_for(self, base: str, target: str) -> str:
        """OpenCode needs a base URL that ends in /v1. The SDKs in its tools inherit that, and add their own."""
        return super().url_for(base, target.removeprefix("/v1") if target.startswith("/v1/v1/") else target)

    def issued_key(self, headers: Mapping[str, str]) -> bool:
        return headers.get("authorization", "").startswith("Bearer sk-ant-")

    def is_asked(self, path: str, headers: Mapping[str, str]) -> bool:
        return "anthropic-version" in headers or "anthropic-beta" in headers or path == "/api/hello"

    def needs_no_key(self, url: str, headers: Mapping[str, str]) -> bool:
        """The SDKs trade a workload's identity or a login's refresh token for a key at their base URL."""
        return url.endswith("/v1/oauth/token") and "anthropic-beta" in headers


ANTHROPIC = Anthropic()
