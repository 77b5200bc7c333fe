"""Reads the traffic of a program that relay does not know, and finds failures in its tools' results."""

import ast
import re
import warnings
from collections.abc import Mapping

from relay.hooks.common.adapter import CommonTools
from relay.hooks.common.conventions import EXIT_CODES, FAILED_FLAGS, PARENT_HEADER, SESSION_HEADERS, first_line
from relay.model.messages import MASK, Message, Request, ToolRequest
from relay.model.observations import Origin, Reading
from relay.spec.agent import PROGRAM
from relay.util.jsonio import Json, label, obj, parse_object

_SUCCEEDED_FLAGS = ("success", "ok")
# What may stand beside an error. With more than these, the error is a field of some record that the tool found.
_OF_AN_ERROR = frozenset(
    ("error", "message", "code", "type", "status", "status_code", "detail", "details", "hint", "traceback", "tool")
)
_NO_ERROR = ("", "none", "null", "false")
_LONGEST_LITERAL = 100_000
_REPORTED = "the tool reported an error"

# mini-swe-agent's template, and what `subprocess.run` returns as Python prints it.
_TAGGED_CODE = re.compile(r"(?:<exception>.*?</exception>\s*)?<returncode>(-?\d{1,10})</returncode>", re.DOTALL)
_PRINTED_CODE = re.compile(r"CompletedProcess\(args=.*?['\"\])], returncode=(-?\d{1,10})[,)]", re.DOTALL)
# How each framework's own text begins and ends.
_FRAMES = (
    ("An error occurred while running the tool.", ""),  # openai-agents 0.28
    ("", "\n\nFix the errors and try again."),  # pydantic-ai 2.82
    ("Error: ", "\n Please fix your mistakes."),  # LangGraph 1.3
    ("Error executing tool '", "\n Please fix the error and try again."),
    ("Error invoking tool '", "\n Please fix the error and try again."),
)
_WHOLE_TEXTS = re.compile(
    r"Tool '[^']+' (timed out after [\d.]+ seconds|not found)\."  # openai-agents 0.28
    r"|Error: \S+ is not a valid tool, try one of \[.*\]\."  # LangGraph 1.3
)

_ANSWER_TOOL = "final_result"  # pydantic-ai 2.82 takes structured output so, with a suffix if there are several types


def failure_in(result: str) -> str:
    """Return why a tool failed, or "" if nothing says that it did.

    Only a result's own frame counts: a search or a file may mention any number of errors, and still have succeeded.
    """
    text = result.strip()
    if (fields := _object_in(text)) is not None:
        return _failure_of_object(fields)
    if code := _TAGGED_CODE.match(text) or _PRINTED_CODE.match(text):
        return _exit_failure(int(code[1]))
    is_framed = any(text.startswith(start) and text.endswith(end) for start, end in _FRAMES)
    return first_line(text) if is_framed or _WHOLE_TEXTS.fullmatch(text) else ""


def _object_in(text: str) -> Json | None:
    """Parse an object from JSON, or as Python prints a dict, which is what openai-agents sends."""
    if not (text.startswith("{") and text.endswith("}")):
        return None
    if not text.startswith("{'"):
        return parse_object(text)
    if len(text) > _LONGEST_LITERAL:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # of a bad escape, which would print over the program's output
            value = ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _failure_of_object(fields: Json) -> str:
    codes = [fields[key] for key in EXIT_CODES if type(fields.get(key)) is int]
    if codes and codes[0]:
        return _exit_failure(codes[0])
    cause = _cause_in(fields.get("error"))
    if any(fields.get(key) is True for key in FAILED_FLAGS):
        return cause or _REPORTED
    if codes:  # beside an exit code of 0, an `error` is the command's stderr
        return ""
    if any(fields.get(key) is False for key in _SUCCEEDED_FLAGS):
        return cause  # with no cause it may be the answer, as of a check
    if not _OF_AN_ERROR.issuperset(key for key, value in fields.items() if value):
        return ""
    status = fields.get("status")
    if status == "error":
        return cause or _cause_in(fields.get("message")) or _REPORTED
    return "" if status in ("ok", "success") else cause


def _cause_in(error: object) -> str:
    """Return the cause that an `error` field gives. A number there is a measurement's error, and no failure."""
    if error is True:
        return _REPORTED
    if isinstance(error, dict) and error:
        return _cause_in(error.get("message")) or _REPORTED
    if isinstance(error, str) and error.strip().lower() not in _NO_ERROR:
        return first_line(error)
    return ""


def _exit_failure(code: int) -> str:
    return f"exit code {code}" if code else ""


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
    """Name the tools that take structured output. One way is to offer a single tool, and force a call to it."""
    choice = obj(request.parameters.get("tool_choice"))
    forced = label(choice.get("name") or obj(choice.get("function")).get("name")) if len(request.tools) == 1 else ""
    return tuple(tool.name for tool in request.tools if tool.name == forced or tool.name.startswith(_ANSWER_TOOL))


def _first_id(headers: Mapping[str, str], *names: str) -> str:
    """Return the first id that is not masked, since all masked ids look alike and would join strangers."""
    values = (label(headers.get(name)).strip() for name in names)
    return next((value for value in values if value and MASK not in value), "")
