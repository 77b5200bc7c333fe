"""Reads what several agents spell alike: their tools, their lifecycle hooks, and the openings of their side calls."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping

from relay.apis.fields import read_arguments
from relay.hooks.common.conventions import HOOK_SHAPE
from relay.model import observations as seen
from relay.model.captures import RunInfo
from relay.model.messages import Edit, Request, ToolRequest
from relay.model.observations import Observation, Origin, Reading
from relay.spec.adapter import Adapter, Answers, Spawn, Targets
from relay.spec.kept import contents, counts, labels
from relay.util.jsonio import Json, as_text, label, obj, objects, string, without
from relay.util.structs import replace

_PATHS = ("file_path", "filePath", "notebook_path", "absolute_path", "path")
_TELLING = ("command", "cmd", "pattern", "query", *_PATHS, "url", "description", "task_name", "goal", "skill", "prompt")
_BEFORE, _AFTER = ("old_string", "oldString", "old_str"), ("new_string", "newString", "new_str", "new_source")
_WHOLE = ("content", "file_text")
_EDITING = re.compile(
    r"(multi|notebook)?edit|write(_file)?|edit_file|replace|(apply_)?patch|str_replace(_based_edit_tool|_editor)"
)
_FILE_IN_A_PATCH = re.compile(r"^\*\*\* (Add|Update|Delete) File: (.+)\n?(?:\*\*\* Move to: (.+)\n?)?", re.MULTILINE)
_COMMANDS = ("command", "cmd", "chars", "data")  # the last two are typed into a running process
_FOLDERS = ("workdir", "dir_path")
_FILE_FILTERS = ("glob", "include", "include_pattern", "file_glob")
_NAMES = ("subagent_type", "agent_type", "agent_name", "skill", "name")
_URL = re.compile(r"https?://[^\s\"'<>(),]+", re.IGNORECASE)
_LONGEST_SUBJECT = 400

_ENVELOPE = ("hook_event_name", "session_id", "cwd", "transcript_path")
_TOOL_SHAPE = labels("tool_name tool_use_id") | contents("tool_input tool_response")

_SHOW_A_MESSAGE = ("UserPromptSubmit", "PreToolUse", "PostToolUse", "Stop")


class CommonTools(Adapter):
    spawning_tools: tuple[str, ...] = ()  # each starts one subagent, on its `prompt`
    results_name_subagents = False
    side_openings: Mapping[str, str] = {}  # the label of a side call, by how its system prompt begins

    def side_by_opening(self, request: Request) -> str:
        texts = [message.text.lstrip() for message in request.system]
        sides = self.side_openings.items()
        return next((side for opening, side in sides if any(text.startswith(opening) for text in texts)), "")

    def outline(self, text: str, stand_in: Callable[[str], str]) -> str:
        """Keep the opening words that tell a side call."""
        for opening in self.side_openings:
            if text.lstrip().startswith(opening):
                return f"{opening} {stand_in(text)}"
        return ""

    def spawn(self, tool: ToolRequest) -> Spawn | None:
        if tool.name not in self.spawning_tools:
            return None
        goal, title = string(tool.arguments.get("prompt")), label(tool.arguments.get("description"))
        return Spawn((goal.strip(),), goal, result_names_child=self.results_name_subagents, title=title)

    def subject(self, tool: ToolRequest) -> str:
        if edits := self.edits(tool):
            return ", ".join(dict.fromkeys(edit.path for edit in edits))[:_LONGEST_SUBJECT]
        telling = (tool.arguments[key] for key in _TELLING if key in tool.arguments)
        tasks = (task.get("goal") for task in objects(tool.arguments.get("tasks")))
        return next(filter(None, map(_words, (*telling, *tasks, *tool.arguments.values()))), "")[:_LONGEST_SUBJECT]

    def edits(self, tool: ToolRequest) -> tuple[Edit, ...]:
        if not _EDITING.fullmatch(tool.name.rpartition(".")[2].lower()):
            return ()
        return (*_replacements(tool.arguments), *_patches(tool.arguments))

    def gist_of_call(self, tool: ToolRequest) -> str:
        """Leave out a command's description, which is only for show."""
        if "command" not in tool.arguments:
            return tool.signature
        return replace(tool, arguments=tool.arguments | {"description": ""}).signature

    def targets(self, tool: ToolRequest) -> Targets:
        arguments = tool.arguments
        paths = _strings(arguments, *_PATHS, "dir_path", "paths")
        filters = [os.path.join(*paths[:1], each) for each in _strings(arguments, *_FILE_FILTERS) if each[:1] != "!"]
        patches = _strings(arguments, *_COMMANDS, "patch", "patchText", "input")
        patched = [path for text in patches for _, *named in _FILE_IN_A_PATCH.findall(text) for path in named]
        folder = _first(arguments, _FOLDERS) if _strings(arguments, *_COMMANDS) else ""
        return Targets(
            commands=tuple(_script(arguments[key]) for key in _COMMANDS if key in arguments),
            folder=folder or "",
            paths=(*paths, *filters),
            patched=tuple(path.strip() for path in patched),
            urls=(*_strings(arguments, "url", "urls"), *_URL.findall(string(arguments.get("prompt")))),
            names=tuple(_strings(arguments, *_NAMES)),
        )


def _strings(arguments: Json, *keys: str) -> list[str]:
    """Return the strings under these keys, each of which may hold one or a list."""
    values = (arguments.get(key) for key in keys)
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if isinstance(item, str)]


def _script(command: object) -> str:
    return shlex.join(map(string, command)) if isinstance(command, list) else string(command)


def _words(value: object) -> str:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return " ".join(value)
    return string(value)


def _first(arguments: Json, keys: tuple[str, ...]) -> str | None:
    return next((string(arguments[key]) for key in keys if key in arguments), None)


def _replacements(arguments: Json) -> Iterator[Edit]:
    if path := _first(arguments, _PATHS):
        for each in objects(arguments.get("edits")) or [arguments]:
            if (after := _first(each, (*_AFTER, *_WHOLE))) is not None:
                yield Edit(path, _first(each, _BEFORE) or "", after)


def _patches(arguments: Json) -> Iterator[Edit]:
    for text in map(string, arguments.values()):
        if text.lstrip().startswith("*** Begin Patch"):
            _, *pieces = _FILE_IN_A_PATCH.split(text.rstrip().removesuffix("*** End Patch"))
            for start in range(0, len(pieces), 4):
                action, path, moved_to, lines = pieces[start : start + 4]
                yield Edit(path.strip(), "", "", lines, (moved_to or "").strip(), action == "Delete")
    for path, change in obj(arguments.get("changes")).items():  # as Codex logs a patch
        content, patch, moved_to = (string(obj(change).get(key)) for key in ("content", "unified_diff", "move_path"))
        is_deletion = label(obj(change).get("type")) == "delete"
        yield Edit(path, *((content, "") if is_deletion else ("", content)), patch, moved_to, is_deletion)


class LifecycleAdapter(CommonTools):
    turn_field = "prompt_id"
    shape = {
        **HOOK_SHAPE,
        **_TOOL_SHAPE,
        **labels("agent_id agent_type prompt_id thread_id source trigger attempt_number response_id"),
        **contents("last_assistant_message compact_summary error"),
        **counts("token_usage"),
        "tool_calls": _TOOL_SHAPE,
    }

    def subagent_of(self, payload: Json) -> str:
        return label(payload.get("agent_id"))

    def read_hook(self, payload: Json, run: RunInfo) -> Reading:
        event = label(payload.get("hook_event_name"))
        observations = self.observe(event, payload)
        return observations, Origin(
            session=label(payload.get("session_id")),
            subagent=self.subagent_of(payload) if observations else "",
            turn=label(payload.get(self.turn_field)) if event == "UserPromptSubmit" else "",
            model=label(payload.get("model")),
            project=label(payload.get("cwd")),
        )

    def observe(self, event: str, payload: Json) -> list[Observation]:
        """Read the events that these agents share. Each agent's adapter first reads its own."""
        subagent, answer = self.subagent_of(payload), as_text(payload.get("last_assistant_message"))
        match event:
            case "SessionStart":
                return [seen.SessionStarted()]
            case "SessionEnd":
                return [seen.SessionEnded(label(payload.get("reason")))]
            case "UserPromptSubmit":
                prompt = string(payload.get("prompt"))
                return [seen.TurnStarted(prompt, prompt.lstrip().startswith(self.injected_prefixes))]
            case "Stop":
                return [seen.TurnAnswered(answer), seen.TurnEnded()]
            case "PreToolUse":
                return [seen.ToolStarted(tool_request(payload))]
            case "SubagentStart" if subagent:
                role = label(payload.get("agent_type"))
                return [seen.SubagentSeen(subagent, role="" if role == "default" else role)]
            case "SubagentStop" if subagent:
                return [seen.SubagentEnded(subagent, answer)]
            case "PreCompact":
                return [seen.CompactionStarted()]
            case "PostCompact":
                return [seen.CompactionEnded(as_text(payload.get("compact_summary")))]
        noted = seen.Noted(event or "hook", without(payload, *_ENVELOPE))
        return [noted, seen.PersonAsked(tool_request(payload))] if event == "PermissionRequest" else [noted]


def tool_request(payload: Json, id_field: str = "tool_use_id") -> ToolRequest:
    arguments = read_arguments(payload.get("tool_input"))
    return ToolRequest(label(payload.get(id_field)), label(payload.get("tool_name")), arguments)


class LifecycleAnswers(Answers):
    def denial(self, reason: str) -> Json:
        decision = {"hookEventName": "PreToolUse", "permissionDecision": "deny", "permissionDecisionReason": reason}
        return {"hookSpecificOutput": decision}

    def notice(self, hook: Json, text: str) -> Json | None:
        is_on_screen = hook.get("hook_event_name") in _SHOW_A_MESSAGE and not hook.get("agent_id")
        return {"systemMessage": text} if is_on_screen else None
