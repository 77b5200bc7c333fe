"""How OpenCode is stopped, or denied a tool. Checked against OpenCode 1.19.5."""

import re

from relay.model.raw import RawRequest
from relay.spec.adapter import Answer, Answers
from relay.spec.api import Provider
from relay.util.jsonio import Json

# Whatever an error's status, OpenCode retries if its text holds one of these, and compacts if it seems to say that the
# context is full. A refusal may hold any figure, and a replay's may quote a prompt.
_TRIGGERS = re.compile(
    r"(?=429|50[0234]|524|rate[ _-](?:limit|increased)|too many|overloaded|unavailable|(?<=[\s_-])error|terminated"
    r"|fetch|upstream connect|connection|socket|reset before|getaddrinfo|enotfound|eai_again|econn|etimedout"
    r"|time(?:d? )?out|request again|retry your|exhausted|try again|at capacity"
    r"|exceed|too (?:long|large)|context[ _](?:length|window|size)|too_large|max(?:imum| tokens)"
    r"|reduce the length|no body).",
    re.IGNORECASE,
)
_WORD_JOINER = "\u2060"  # which has no width, so people read the text as it was


class OpenCodeAnswers(Answers):
    def refusal(self, request: RawRequest, provider: Provider, words: str) -> Answer:
        return super().refusal(request, provider, _TRIGGERS.sub(rf"\g<0>{_WORD_JOINER}", words))

    def denial(self, reason: str) -> Json:
        return {"denial": reason}
