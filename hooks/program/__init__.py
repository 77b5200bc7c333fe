"""Describes any program that takes its base URL from the environment, as the official SDKs do."""

from relay.hooks.common.conventions import EXIT_CODES, FAILED_FLAGS, PARENT_HEADER, SESSION_HEADERS
from relay.spec.agent import PROGRAM, AgentSpec, deferred
from relay.spec.kept import Kept


class AnyProgram(AgentSpec):
    name = PROGRAM
    kept = Kept(headers=(*SESSION_HEADERS, PARENT_HEADER), outcomes=(*EXIT_CODES, *FAILED_FLAGS))

    adapter = deferred("relay.hooks.program.adapter:Program")
    plan = deferred("relay.hooks.program.launcher:ProgramPlan")


SPEC = AnyProgram()
