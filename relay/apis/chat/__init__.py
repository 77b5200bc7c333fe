"""Describes OpenAI's Chat Completions, which many servers nearly speak."""

from typing import TYPE_CHECKING

from relay.apis.providers import KEPT_BY_OPENAI, OPENAI
from relay.spec.api import ApiSpec

if TYPE_CHECKING:
    from relay.spec.codec import Codec


class ChatApi(ApiSpec):
    name = "chat"
    provider = OPENAI
    paths = ("/v1/chat/completions", "/chat/completions")
    call_ending = "/chat/completions"
    # What servers of this API offer beside it.
    free_ending = (
        r"/(?:(?:de)?tokenize|apply-template|moderations|api/(?:show|pull|tags)|oauth/token"
        r"|(?:files|uploads|conversations|assistants|vector_stores|analytics-events)(?:/[^/]+){0,2}|traces/ingest)(?<!/completions)"
    )
    kept = KEPT_BY_OPENAI

    def codec(self) -> "Codec":
        from relay.apis.chat.codec import CHAT

        return CHAT


SPEC = ChatApi()
