"""Describes OpenAI's Responses API."""

from typing import TYPE_CHECKING

from relay.apis.providers import KEPT_BY_OPENAI, OPENAI
from relay.spec.api import ApiSpec

if TYPE_CHECKING:
    from relay.spec.codec import Codec


class ResponsesApi(ApiSpec):
    name = "responses"
    provider = OPENAI
    paths = ("/v1/responses", "/responses")
    call_ending = "/responses(?:/compact)?"
    fetch_ending = "/responses/(?!input_tokens)[^/]+(?:/cancel)?"
    free_ending = "/responses/input_tokens"
    kept = KEPT_BY_OPENAI

    def codec(self) -> "Codec":
        from relay.apis.responses.codec import RESPONSES

        return RESPONSES


SPEC = ResponsesApi()
