"""What an agent's hooks and traffic mean, in relay's own terms."""

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from relay.model.captures import RunInfo
from relay.model.edits import Edit
from relay.model.messages import Message, Request, ToolRequest
from relay.model.observations import Origin, Reading
from relay.model.raw import RawRequest
from relay.spec.api import Provider
from relay.spec.kept import Fields
from relay.util.jsonio import Json, dumps, label

OWN_SESSION_HEADER = "x-nemo-relay-session-id"


@dataclass(frozen=True)
class Spawn:
    """A tool call that starts subagents."""

    hints: tuple[str, ...] = ()
    goal: str = ""
    several: bool = False
    result_names_child: bool = False
    title: str = ""  # of the task


@dataclass(frozen=True)
class Volatile:
    """What differs in an agent's tool results from one run to the next, as patterns."""

    ids: tuple[str, ...] = ()  # that the agent makes, and the model may quote. Each is its pattern's group.
    noise: tuple[str, ...] = ()


@dataclass(frozen=True)
class Targets:
    """What a tool call's arguments name, for tool rules. Which of these count depends on the kind of tool."""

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
    compaction_prefixes: tuple[str, ...] = ()  # of the message that replaces compacted history
    uncached_prefixes: tuple[str, ...] = ()  # of system blocks that the provider leaves out of its cache key
    mcp_tool_names: tuple[str, ...] = ()  # patterns of MCP tools' names, whose group is the server
    nested_fields: tuple[str, ...] = ()  # the objects in a hook that hold more of its fields
    shape: Fields = {}  # what `metadata_only` keeps of its hooks
    hooks_tell_results = True  # whole, as the model is shown them
    hooks_identify_tools = True  # by an id or a subagent. If not, the traffic says better whose call it is.
    knows_traffic_by_content = False  # having no headers of its own, it is asked last

    def read_hook(self, payload: Json, run: RunInfo) -> Reading:
        """Must cope with any field being absent or of any type."""
        return [], Origin()

    def whole_body(self, payload: Json) -> Json | None:
        """The request or reply that a hook holds in the provider's own form, if it holds one whole."""
        return None

    def read_traffic(self, headers: Mapping[str, str], request: Request) -> Reading | None:
        """What a request says about its origin, or None if it is not recognisably this agent's."""
        return None

    def outline(self, text: str, stand_in: Callable[[str], str]) -> str:
        """Under `metadata_only`: a text that `read_traffic` knows by its form, with stand-ins for its content."""
        return ""

    def mcp_server(self, tool: str) -> str | None:
        matches = (re.match(pattern, tool) for pattern in self.mcp_tool_names)
        return next((match[1] for match in matches if match), None)

    def volatile_patterns(self) -> Volatile:
        return Volatile()

    def lasting_part(self, result: str) -> str:
        """Of a tool's result: what another run would give again."""
        result = self.gist_of_result(result)
        for pattern in self.volatile_patterns().noise:
            result = re.sub(pattern, "", result)
        return result.strip()

    def subject(self, tool: ToolRequest) -> str:
        """The argument that says most about the call."""
        return next((value for value in tool.arguments.values() if isinstance(value, str)), "")

    def edits(self, tool: ToolRequest) -> tuple[Edit, ...]:
        return ()

    def targets(self, tool: ToolRequest) -> Targets:
        return Targets()

    def spawn(self, tool: ToolRequest) -> Spawn | None:
        return None

    def final_answer(self, tool: ToolRequest) -> str | None:
        """If a subagent ends its work with this tool call, which then gets no result: its answer."""
        return None

    def runs_other_tools(self, tool: ToolRequest) -> bool:
        """Whether tools that hooks report during this one, and that no model asked for, are its children."""
        return False

    def failure(self, tool: ToolRequest, result: Message) -> str:
        """Why a tool call failed, judged from the result that the model is shown."""
        return "the tool reported an error" if result.failed else ""

    def gist_of_call(self, tool: ToolRequest) -> str:
        """Equal for calls that do the same."""
        return tool.signature

    def gist_of_result(self, text: str) -> str:
        """Without what the agent adds, and changes each time."""
        return text

    def is_waiting(self, tool: ToolRequest, result: str) -> bool:
        """Whether the call only waited for work that is still running. To repeat such a call is no loop."""
        return False

    def inner_failures(self, result: Message) -> dict[str, str]:
        """For a tool that ran others: why each one failed, by its output."""
        return {}


class Adapters:
    """Every agent's adapter, by name."""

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
        return observations, origin


class LocalResponse(NamedTuple):
    """Given in the provider's place."""

    status: int
    body: bytes
    content_type: str = "application/json"
    turn: Callable[[], Awaitable[None]] | None = None  # only a recorded reply has one, and waits for it


class Answers:
    """As it stands, for a client that relay does not know."""

    refusal_status = 400  # no SDK retries it, and none takes it for a fault of the key

    def refusal(self, request: RawRequest, provider: Provider, words: str) -> LocalResponse:
        body = provider.error_body(self.refusal_status, words) | {"message": words}  # where cloud SDKs look
        return LocalResponse(self.refusal_status, dumps(body))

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
