"""What the traffic of a program that relay does not know means."""

from collections.abc import Mapping

from relay.hooks.common.conventions import PARENT_HEADER, SESSION_HEADERS
from relay.hooks.common.tools import CommonTools
from relay.hooks.program.failures import failure_in
from relay.model.messages import MASK, Message, Request, ToolRequest
from relay.model.observations import Origin, Reading
from relay.spec.agent import PROGRAM
from relay.util.jsonio import label, obj

_ANSWER_TOOL = "final_result"  # pydantic-ai 2.82 takes structured output so, with a suffix if there are several types


class Program(CommonTools):
    name = PROGRAM

    def read_traffic(self, headers: Mapping[str, str], request: Request) -> Reading | None:
        return [], Origin(
            common_session=_first_id(headers, *SESSION_HEADERS),
            common_parent=_first_id(headers, PARENT_HEADER),
            answer_tools=_answer_tools(request),
        )

    def failure(self, tool: ToolRequest, result: Message) -> str:
        return super().failure(tool, result) or failure_in(result.text)


def _answer_tools(request: Request) -> tuple[str, ...]:
    """Structured output is also taken by offering one tool, and naming it as the one to call."""
    choice = obj(request.parameters.get("tool_choice"))
    forced = label(choice.get("name") or obj(choice.get("function")).get("name")) if len(request.tools) == 1 else ""
    return tuple(tool.name for tool in request.tools if tool.name == forced or tool.name.startswith(_ANSWER_TOOL))


def _first_id(headers: Mapping[str, str], *names: str) -> str:
    """All masked ids look alike, and would join strangers."""
    values = (label(headers.get(name)).strip() for name in names)
    return next((value for value in values if value and MASK not in value), "")
