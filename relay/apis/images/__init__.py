"""Describes image generation, by OpenAI's API and by Imagen's."""

from typing import TYPE_CHECKING

from relay.spec.api import ApiSpec

if TYPE_CHECKING:
    from relay.spec.codec import Codec


class ImagesApi(ApiSpec):
    name = "images"
    call_ending = "/images/(?:generations|edits|variations)|imagen[^/]*:predict"

    def codec(self) -> "Codec":
        from relay.apis.images.codec import IMAGES

        return IMAGES


SPEC = ImagesApi()
