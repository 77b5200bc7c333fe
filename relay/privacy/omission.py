"""Metadata-only recording: structure, names, ids and counts stay, and everything that was said goes."""

import hmac
from typing import Any

from relay.jsonio import as_text, parse_object

STAND_IN = "[omitted "
_METADATA_KEYS = frozenset(
    "type role id name namespace model response_model provider status child_status finish_reason stop_reason object "  # noqa: SIM905
    "hook_event_name tool_name agent_type child_role api_mode platform source trigger kind service_tier media_type "
    "ttl effort reason base_url telemetry_schema_version error_type execution".split()
)
_FREE_FORM_KEYS = frozenset(
    "input arguments args tool_input tool_response result action operation parameters input_schema schema "  # noqa: SIM905
    "metadata client_metadata variables logprobs".split()
)


class Omitter:
    """Equal texts get equal stand-ins, so that calls can still be matched; the salt keeps them from being guessed."""

    def __init__(self, salt: bytes, kept_prefixes: tuple[str, ...]) -> None:
        self._salt = salt
        self._kept_prefixes = kept_prefixes

    def omit(self, value: Any, key: str = "") -> Any:
        if isinstance(value, str):
            is_metadata = (key in _METADATA_KEYS or key.endswith("_id")) and " " not in value
            return value if is_metadata or key == "cwd" or not value else self._stand_in(value)
        if not isinstance(value, dict | list):
            return value
        if isinstance(value, list) and (key == "input" or key not in _FREE_FORM_KEYS):  # "input" may be the history
            return [self.omit(item) for item in value]
        if key in _FREE_FORM_KEYS or isinstance(value, list):  # its keys are the user's own: a "name" in it is content
            return {"omitted": self._stand_in(as_text(value))} if value else {}
        return {name: self.omit(item, name) for name, item in value.items()}

    def _stand_in(self, text: str) -> str:
        tag = hmac.digest(self._salt, text.encode("utf-8", "surrogatepass"), "sha256").hex()[:12]
        stand_in = f"{STAND_IN}{len(text)} characters {tag}]"
        if text.startswith("{") and isinstance(code := (parse_object(text) or {}).get("exit_code"), int):
            return as_text({"exit_code": code, "omitted": stand_in})
        # The harness's own markers say who wrote a text, and nothing of what it says.
        return next((prefix for prefix in self._kept_prefixes if text.startswith(prefix)), "") + stand_in
