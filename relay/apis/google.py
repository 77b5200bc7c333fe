"""Google's Gemini API."""

import re
from collections.abc import Mapping

from relay.spec.api import Provider
from relay.util.jsonio import Json

_OWN_PATH = re.compile(r"^/upload/v1|^/v1(?:alpha|beta)\d*/|/(?:models|tunedModels|endpoints)/[^:]+:[a-z]\w+$")
_STATUSES = {502: "UNAVAILABLE", 504: "DEADLINE_EXCEEDED"}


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
        return {"error": {"code": status, "message": message, "status": _STATUSES.get(status, "INVALID_ARGUMENT")}}

    def owns_path(self, path: str) -> bool:
        return _OWN_PATH.search(path) is not None

    def is_asked(self, path: str, headers: Mapping[str, str]) -> bool:
        return "x-goog-api-key" in headers

    def needs_no_key(self, url: str, headers: Mapping[str, str]) -> bool:
        """A file's bytes go to a URL that Google gave in answer to a request with a key."""
        return "x-goog-upload-command" in headers and "upload_id=" in url

    def client_url(self, gateway_url: str, upstream: str | None, own: str | None) -> str:
        """Only when asked for: with this variable set, Google's SDK also sends its WebSockets to it, over TLS."""
        return gateway_url if upstream else ""


GEMINI = Gemini()
