"""How Codex is stopped."""

from relay.hooks.common.answers import LifecycleAnswers
from relay.model.raw import RawRequest
from relay.spec.adapter import Answer
from relay.spec.api import Provider


class CodexAnswers(LifecycleAnswers):
    def refusal(self, request: RawRequest, provider: Provider, words: str) -> Answer:
        """0.177.3 retries any other status, and prints a JSON body raw."""
        return Answer(400, words.encode(), "text/plain")
