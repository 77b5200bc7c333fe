"""Describes Bedrock's Converse."""

from typing import TYPE_CHECKING

from relay.spec.api import ApiSpec
from relay.spec.kept import Kept

if TYPE_CHECKING:
    from relay.spec.codec import Codec


class ConverseApi(ApiSpec):
    name = "converse"
    call_ending = "/model/.+/converse(?:-stream)?"
    free_ending = "/model/.+/count-tokens"
    hosts = ("bedrock-runtime.*.amazonaws.com", "bedrock-runtime-fips.*.amazonaws.com", "bedrock-runtime.*.api.aws")
    host_variables = ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME",)
    kept = Kept(
        headers=("x-amzn-bedrock-", "x-amzn-requestid", "x-amzn-errortype"),
    )

    def codec(self) -> "Codec":
        from relay.apis.converse.codec import CONVERSE

        return CONVERSE


SPEC = ConverseApi()
