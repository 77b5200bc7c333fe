"""Describes Bedrock's `invoke` and Vertex's `rawPredict`, which carry each model's own API."""

from typing import TYPE_CHECKING

from relay.spec.api import ApiSpec

if TYPE_CHECKING:
    from relay.spec.codec import Codec


class InvokeApi(ApiSpec):
    name = "invoke"
    call_ending = "/model/.+/invoke(?:-with-response-stream)?|:(?:streamR|r)awPredict"
    free_ending = "/count-tokens:rawPredict"

    def codec(self) -> "Codec":
        from relay.apis.invoke.codec import INVOKE

        return INVOKE


SPEC = InvokeApi()
