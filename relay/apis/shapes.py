"""Lists what `metadata_only` keeps of the fields that several APIs have in common."""

from relay.spec.kept import ERROR, IDENTIFIERS, Fields, contents, counts, labels, one_of

# A tool's result may be any JSON, so within content a key such as `type` or `name` can be the user's own.
_PART_TYPES = one_of(
    "text refusal thinking redacted_thinking input_text output_text summary_text reasoning_text encrypted_content "
    "image image_url input_image computer_screenshot document document_url file input_file input_audio audio_url "
    "video_url input_video search_result tool_reference"
)
MARKER: Fields = {"cache_control": {"type": one_of("ephemeral"), "ttl": one_of("5m 1h")}}
PART: Fields = {"type": _PART_TYPES} | contents("text refusal thinking") | MARKER

_FUNCTION = labels("type name model defer_loading") | contents("description parameters input_schema") | MARKER
TOOL: Fields = _FUNCTION | {"function": _FUNCTION, "custom": _FUNCTION, "tools": _FUNCTION}

COMMON: Fields = {
    **IDENTIFIERS,
    **ERROR,
    **labels("id type object model stream service_tier temperature top_p max_tokens system_fingerprint"),
    **counts("usage timings"),
    **contents("message Message msg detail status_msg error_msg errmsg errorMessage"),
    "errors": counts("code") | contents("message"),
    **counts("code status_code error_code success"),
    "Output": labels("__type"),
    "base_resp": counts("status_code") | contents("status_msg"),
    "metadata": IDENTIFIERS,
}
OPENAI_CACHING: Fields = {
    **contents("prompt_cache_key"),
    **labels("prompt_cache_retention"),
    "prompt_cache_options": labels("mode ttl"),
    "prompt_cache_diagnostics": labels("type reason cache_missed_tokens"),
}
