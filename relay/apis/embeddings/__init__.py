"""Describes embeddings, as OpenAI, Gemini and Vertex make them."""

from typing import TYPE_CHECKING

from relay.spec.api import ApiSpec

if TYPE_CHECKING:
    from relay.spec.codec import Codec


class EmbeddingsApi(ApiSpec):
    name = "embeddings"
    call_ending = "/embeddings|:(?:embedContent|batchEmbedContents)|embedding[^/]*:predict"

    def codec(self) -> "Codec":
        from relay.apis.embeddings.codec import EMBEDDINGS

        return EMBEDDINGS


SPEC = EmbeddingsApi()
