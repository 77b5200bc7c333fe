"""How the enforcer's decisions are put to an agent, so that it takes them cleanly."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from relay.model.messages import Request, ToolRequest
from relay.model.raw import RawRequest
from relay.spec.api import Provider
from relay.util.jsonio import Json, dumps


class Answer(NamedTuple):
    """Given in the provider's place."""

    status: int
    body: bytes
    content_type: str = "application/json"
    turn: Callable[[], Awaitable[None]] | None = None  # only a recorded reply has one, and waits for it


class Answers:
    """As it stands, for a client that relay does not know."""

    refusal_status = 400  # no SDK retries it, and none takes it for a fault of the key

    def refusal(self, request: RawRequest, provider: Provider, words: str) -> Answer:
        body = provider.error_body(self.refusal_status, words) | {"message": words}  # where cloud SDKs look
        return Answer(self.refusal_status, dumps(body))

    def must_pass(self, request: RawRequest) -> bool:
        """Whether the agent would lose part of its session if this request were refused."""
        return False

    def stop(self, words: str) -> Json | None:
        """The reply to its middleware, which has asked whether a model call may be made."""
        return None

    def denial(self, reason: str) -> Json | None:
        """The reply to the hook before a tool call. None if the agent's hooks cannot deny one."""
        return None

    def is_side_call(self, request: Request) -> bool:
        """For one that offers tools, and that its adapter cannot tell from traffic alone."""
        return False

    def tool_to_run(self, hook: Json) -> ToolRequest | None:
        """The tool call that its middleware asks about, which runs only if the reply says so."""
        return None

    def tool_outcome(self, result: str | None) -> Json:
        """The reply to that. With None the tool is to run."""
        return {}

    def notice(self, hook: Json, text: str) -> Json | None:
        """The reply that shows the user a line, and the model nothing. None if this hook has none."""
        return None
