"""Describes Anthropic's Messages API."""

from typing import TYPE_CHECKING

from relay.apis.providers import ANTHROPIC
from relay.spec.api import ApiSpec
from relay.spec.kept import Kept

if TYPE_CHECKING:
    from relay.spec.codec import Codec


class MessagesApi(ApiSpec):
    name = "messages"
    provider = ANTHROPIC
    paths = ("/v1/messages",)
    call_ending = "/messages"
    free_ending = (
        r"/messages/count_tokens|/threads(?:/[^/]+/messages)?|/api/(?:event_logging|oauth|eval|claude_code)(?:/.*)?"
    )
    kept = Kept(
        headers=("anthropic-", "x-should-retry", "x-stainless-"),
        query=("beta",),
    )

    def codec(self) -> "Codec":
        from relay.apis.messages.codec import MESSAGES

        return MESSAGES


SPEC = MessagesApi()
