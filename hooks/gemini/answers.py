"""How Gemini CLI is denied a tool."""

from relay.spec.adapter import Answers
from relay.util.jsonio import Json


class GeminiAnswers(Answers):
    def denial(self, reason: str) -> Json:
        return {"decision": "deny", "reason": reason}
