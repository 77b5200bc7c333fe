"""Describes the APIs from before conversations: a prompt, and the text that follows it."""

from typing import TYPE_CHECKING

from relay.spec.api import ApiSpec

if TYPE_CHECKING:
    from relay.spec.codec import Codec


class CompletionsApi(ApiSpec):
    name = "completions"
    call_ending = "(?<!/chat)/completions|/v1/complete"

    def codec(self) -> "Codec":
        from relay.apis.completions.codec import COMPLETIONS

        return COMPLETIONS


SPEC = CompletionsApi()
