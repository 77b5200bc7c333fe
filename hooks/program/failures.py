"""Reads a tool's failure from the common shapes of results.

Only a result's own frame counts: a search or a file may mention any number of errors, and still have succeeded.
"""

import ast
import re
import warnings

from relay.hooks.common.conventions import EXIT_CODES, FAILED_FLAGS
from relay.util.jsonio import Json, parse_object

_SUCCEEDED_FLAGS = ("success", "ok")
# What may stand beside an error. With more than these, the error is a field of some record that the tool found.
_OF_AN_ERROR = frozenset(
    ("error", "message", "code", "type", "status", "status_code", "detail", "details", "hint", "traceback", "tool")
)
_NO_ERROR = ("", "none", "null", "false")
_LONGEST_LITERAL = 100_000
_LONGEST_CAUSE = 200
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


def failure_in(result: str) -> str:
    """Why the tool failed, or "" if nothing says that it did."""
    text = result.strip()
    if (fields := _object_in(text)) is not None:
        return _failure_of_object(fields)
    if code := _TAGGED_CODE.match(text) or _PRINTED_CODE.match(text):
        return _exit_failure(int(code[1]))
    is_framed = any(text.startswith(start) and text.endswith(end) for start, end in _FRAMES)
    return _first_line(text) if is_framed or _WHOLE_TEXTS.fullmatch(text) else ""


def _object_in(text: str) -> Json | None:
    """As JSON, or as Python prints a dict, which is what openai-agents sends."""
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
    """A number is no error, but a measurement's."""
    if error is True:
        return _REPORTED
    if isinstance(error, dict) and error:
        return _cause_in(error.get("message")) or _REPORTED
    if isinstance(error, str) and error.strip().lower() not in _NO_ERROR:
        return _first_line(error)
    return ""


def _exit_failure(code: int) -> str:
    return f"exit code {code}" if code else ""


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:_LONGEST_CAUSE]
