"""Any program that takes its base URL from the environment, as the official SDKs do."""

from typing import TYPE_CHECKING

from relay.spec.agent import PROGRAM, AgentSpec
from relay.spec.kept import Kept

if TYPE_CHECKING:
    from relay.spec.adapter import Adapter
    from relay.spec.launch import Invocation, Plan

# The surest first. OpenCode and Crush send the first, pi the second.
SESSION_HEADERS = ("x-session-id", "session_id", "session-id", "x-litellm-session-id", "helicone-session-id")
PARENT_HEADER = "x-parent-session-id"
# The fields of a tool's result that say how it ended.
EXIT_CODES = ("exit_code", "returncode", "return_code", "exitCode")
FAILED_FLAGS = ("is_error", "isError")


class AnyProgram(AgentSpec):
    name = PROGRAM
    kept = Kept(headers=(*SESSION_HEADERS, PARENT_HEADER), outcomes=(*EXIT_CODES, *FAILED_FLAGS))

    def adapter(self) -> "Adapter":
        from relay.hooks.program.adapter import Program

        return Program()

    def plan(self, invocation: "Invocation") -> "Plan":
        from relay.hooks.program.launcher import plan

        return plan(invocation)


SPEC = AnyProgram()
