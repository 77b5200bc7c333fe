"""Describes Google's generateContent, on the Gemini API and on Vertex."""

from typing import TYPE_CHECKING

from relay.apis.providers import GEMINI
from relay.spec.api import ApiSpec
from relay.spec.kept import Kept

if TYPE_CHECKING:
    from relay.spec.codec import Codec

# What Gemini CLI asks Code Assist about a Google login, besides its model calls.
_ACCOUNT_CALLS = (
    ":(?:loadCodeAssist|onboardUser|retrieveUserQuota|listExperiments|fetchAdminControls|recordCodeAssistMetrics"
    "|setCodeAssistGlobalUserSetting)"
)


class GeminiApi(ApiSpec):
    name = "gemini"
    provider = GEMINI
    call_ending = ":(?:streamG|g)enerateContent"
    free_ending = ":(?:count|compute)Tokens|" + _ACCOUNT_CALLS
    kept = Kept(
        query=("alt",),
    )

    def codec(self) -> "Codec":
        from relay.apis.gemini.codec import GENERATE_CONTENT

        return GENERATE_CONTENT


SPEC = GeminiApi()
