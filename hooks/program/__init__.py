"""Describes any program that takes its base URL from the environment, as the official SDKs do."""

from typing import TYPE_CHECKING

from relay.hooks.common.conventions import EXIT_CODES, FAILED_FLAGS, PARENT_HEADER, SESSION_HEADERS
from relay.spec.agent import PROGRAM, AgentSpec
from relay.spec.kept import Kept

if TYPE_CHECKING:
    from relay.spec.adapter import Adapter
    from relay.spec.launch import Invocation, Plan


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
