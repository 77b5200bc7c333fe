"""Defines how an agent's hooks and traffic are read in relay's own terms, and how the agent is answered."""

import re
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from relay.model.captures import RunInfo
from relay.model.messages import Edit, Message, Request, ToolRequest
from relay.model.observations import Origin, Reading
from relay.model.raw import RawRequest
from relay.spec.api import Provider
from relay.spec.kept import Fields
from relay.util.jsonio import Json, dumps, label
from relay.util.structs import Struct

OWN_SESSION_HEADER = "x-nemo-relay-session-id"


class Spawn(Struct, frozen=True):
    """A tool call that starts subagents."""

    hints: tuple[str, ...] = ()
    goal: str = ""
    several: bool = False
    result_names_child: bool = False
    title: str = ""  # of the task


class Targets(Struct, frozen=True):
    """The commands, files and URLs that a tool call names. Which of them a tool rule reads depends on the tool."""

    commands: tuple[str, ...] = ()
    folder: str = ""  # in which the commands run, if not the agent's own
    paths: tuple[str, ...] = ()
    patched: tuple[str, ...] = ()  # the files that a patch in its text changes
    urls: tuple[str, ...] = ()
    names: tuple[str, ...] = ()  # of a subagent or a skill
    other_names: tuple[str, ...] = ()  # of the tool itself


class Adapter:
    name: str
    injected_prefixes: tuple[str, ...] = ()  # of text that the harness sends in the user's role
    editor_context: re.Pattern[str] | None = None  # what an editor puts before the user's words, in the same prompt
    compaction_prefixes: tuple[str, ...] = ()  # of the message that replaces compacted history
    uncached_prefixes: tuple[str, ...] = ()  # of system blocks that the provider leaves out of its cache key
    mcp_tool_names: tuple[str, ...] = ()  # patterns of MCP tools' names, whose group is the server
    stamps: re.Pattern[str] | None = None  # what the agent adds to a tool's result, and changes each time
    noise: tuple[str, ...] = ()  # patterns of what else differs in a result from one run to the next
    made_ids: tuple[str, ...] = ()  # patterns whose group is an id that the agent makes, and the model may quote
    nested_fields: tuple[str, ...] = ()  # the objects in a hook that hold more of its fields
    shape: Fields = {}  # what `metadata_only` keeps of its hooks
    hooks_tell_results = True  # whole, as the model is shown them
    hooks_identify_tools = True  # by an id or a subagent. If not, the traffic says better whose call it is.
    signature = ""  # words in the system prompt of the requests that only its hooks can place
    knows_traffic_by_content = False  # having no headers of its own, it is asked last

    def read_hook(self, payload: Json, run: RunInfo) -> Reading:
        """Read a hook, in which any field may be absent or of any type."""
        return [], Origin()

    def whole_body(self, payload: Json) -> Json | None:
        """Return the request or reply that a hook holds in the provider's own form, if it holds one whole."""
        return None

    def read_traffic(self, headers: Mapping[str, str], request: Request) -> Reading | None:
        """Return what a request says about its origin, or None if it is not recognisably this agent's."""
        return None

    def outline(self, text: str, stand_in: Callable[[str], str]) -> str:
        """For `metadata_only`, return a text that `read_traffic` still recognises, with stand-ins for its content."""
        return ""

    def own_words(self, prompt: str) -> str:
        """Return a prompt without the context that an editor put before it."""
        context = self.editor_context.match(prompt) if self.editor_context else None
        return prompt[context.end() :] if context else prompt

    def mcp_server(self, tool: str) -> str | None:
        matches = (re.match(pattern, tool) for pattern in self.mcp_tool_names)
        return next((match[1] for match in matches if match), None)

    def lasting_part(self, result: str) -> str:
        """Return the part of a tool's result that another run would give again."""
        result = self.gist_of_result(result)
        for pattern in self.noise:
            result = re.sub(pattern, "", result)
        return result.strip()

    def subject(self, tool: ToolRequest) -> str:
        """Return the argument that says most about the call."""
        return next((value for value in tool.arguments.values() if isinstance(value, str)), "")

    def edits(self, tool: ToolRequest) -> tuple[Edit, ...]:
        return ()

    def targets(self, tool: ToolRequest) -> Targets:
        return Targets()

    def spawn(self, tool: ToolRequest) -> Spawn | None:
        return None

    def final_answer(self, tool: ToolRequest) -> str | None:
        """Return a subagent's answer, if it ends its work with this tool call, which then gets no result."""
        return None

    def runs_other_tools(self, tool: ToolRequest) -> bool:
        """Tell whether tools that hooks report during this one, and that no model asked for, are its children."""
        return False

    def failure(self, tool: ToolRequest, result: Message) -> str:
        """Return why a tool call failed, judged from the result that the model is shown."""
        return "the tool reported an error" if result.failed else ""

    def gist_of_call(self, tool: ToolRequest) -> str:
        """Return a text that is equal for tool calls that do the same."""
        return tool.signature

    def gist_of_result(self, text: str) -> str:
        """Return a result without the parts that the agent adds and changes each time."""
        return self.stamps.sub("", text) if self.stamps else text

    def is_waiting(self, tool: ToolRequest, result: str) -> bool:
        """Tell whether the call only waited for work that is still running. To repeat such a call is no loop."""
        return False

    def inner_failures(self, result: Message) -> dict[str, str]:
        """For a tool that ran others, map the output of each that failed to the cause."""
        return {}


class Adapters:
    """Holds every agent's adapter, by name."""

    def __init__(self, known: list[Adapter], unknown: Adapter) -> None:
        self.known = sorted(known, key=lambda adapter: adapter.knows_traffic_by_content)
        self.unknown = unknown
        self._by_name = {adapter.name: adapter for adapter in known}
        for adapter in known:  # traffic with no hooks may still come from an agent that we know
            unknown.injected_prefixes += adapter.injected_prefixes
            unknown.compaction_prefixes += adapter.compaction_prefixes
            unknown.mcp_tool_names += adapter.mcp_tool_names

    def __getitem__(self, name: str) -> Adapter:
        return self._by_name.get(name, self.unknown)

    def read_traffic(self, headers: Mapping[str, str], request: Request) -> Reading:
        """Ask each adapter where a request comes from. Our own header names the session before any other does."""
        readings = (adapter.read_traffic(headers, request) for adapter in (*self.known, self.unknown))
        observations, origin = next(filter(None, readings), ([], Origin()))
        origin.session = label(headers.get(OWN_SESSION_HEADER)) or origin.session
        signatures = [adapter.signature for adapter in self.known if adapter.signature]
        origin.is_announced = any(words in each.text for words in signatures for each in request.system)
        return observations, origin


class LocalResponse(NamedTuple):
    """A response that relay gives in the provider's place."""

    status: int
    body: bytes
    content_type: str = "application/json"
    turn: Callable[[], Awaitable[None]] | None = None  # only a recorded reply has one, and waits for it


class Answers:
    """Puts the enforcer's decisions to an agent. This base class suits a client that relay does not know."""

    refusal_status = 400  # no SDK retries it, and none takes it for a fault of the key

    def refusal(self, request: RawRequest, provider: Provider, words: str) -> LocalResponse:
        body = provider.error_body(self.refusal_status, words) | {"message": words}  # where cloud SDKs look
        return LocalResponse(self.refusal_status, dumps(body))

    def must_pass(self, request: RawRequest) -> bool:
        """Tell whether the agent would lose part of its session if this request were refused."""
        return False

    def stop(self, words: str) -> Json | None:
        """Return the reply that stops a model call which the agent's middleware has asked about."""
        return None

    def denial(self, reason: str) -> Json | None:
        """Return the hook's reply that denies a tool call, or None if the agent's hooks cannot deny one."""
        return None

    def is_side_call(self, request: Request) -> bool:
        """Tell whether a request that offers tools is a side call, where the adapter cannot tell."""
        return False

    def tool_to_run(self, hook: Json) -> ToolRequest | None:
        """Return the tool call that the middleware asks about, which runs only if the reply says so."""
        return None

    def tool_outcome(self, result: str | None) -> Json:
        """Return the reply that gives the middleware a tool's result. With None, the tool is to run."""
        return {}

    def notice(self, hook: Json, text: str) -> Json | None:
        """Return the reply that shows a line to the user and not to the model, or None if this hook has none."""
        return None
