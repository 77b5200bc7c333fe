"""Describes the rows that the indexer makes of a session, and that every report reads.

Each class is a table, whose columns are its fields and the session's number. A `span` is a span's `index`.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from relay.util.jsonio import Json, present
from relay.util.structs import Struct, asdict

STOP, LOOP, FAILED_TOOL, FAILED_CALL = "stop", "loop", "failed tool", "failed call"
CACHE_MISS, CONTEXT_JUMP, SLOW_STEP = "cache miss", "context jump", "slow step"
SCHEMAS, RESULTS, OUTPUT, NOT_RECORDED = "tool schemas", "tool results", "model output", "not recorded"
# What a share's amount is: the root agent's tokens, or its subagents'. Where the agent gives only a total of its
# prompts' tokens, that total is one row, and the weights by which to share it out are others.
OWN, OF_SUBAGENTS, TOTAL, WEIGHT = "own", "subagents", "total", "weight"


class Summary(NamedTuple):
    """What is known of a session as a whole, apart from its spend."""

    indexed: int = 0  # how many of its captures the rows are made from
    spans: int = 0
    title: str = ""
    name: str = ""
    version: str = ""
    model: str = ""
    user: str = ""
    host: str = ""
    repository: str = ""
    branch: str = ""
    folder: str = ""
    started: int = 0
    updated: int = 0
    ended: str | None = None  # the reason
    is_imported: bool = False
    is_cut_short: bool = False
    turns: int = 0
    tool_calls: int = 0
    subagents: int = 0
    failed_calls: int = 0
    failed_tool_calls: int = 0
    side_calls: int = 0
    lost_captures: int = 0
    masked_values: int = 0
    context_tokens: int | None = None
    git: Json = {}
    metadata: Json = {}
    unseen_calls: Sequence[str] = ()
    faults: Sequence[str] = ()
    runs: Sequence[str] = ()


class SpanRow(NamedTuple):
    """A span's place in the tree as it is shown, where a tool call is beneath the model call that asked for it."""

    span: int
    id: str
    parent: int | None
    kind: str
    step: str
    started: int
    ended: int | None


class TurnRow(NamedTuple):
    span: int
    number: int
    injected: bool


class ModelCallRow(NamedTuple):
    span: int
    number: int
    conversation: str
    run: str
    is_own: bool
    model: str
    provider: str
    side: str
    status: int | None
    failed: bool
    is_answered: bool  # it ended well, in an API that holds conversations
    has_providers_counts: bool
    was_on_the_wire: bool
    first_token_at: int | None
    prompt_tokens: int | None  # of its own conversation. Its charges have all that is billed.
    completion_tokens: int | None
    cached_tokens: int | None
    cache_write_tokens: int | None
    agent_cost: float | None
    request_capture: int
    reply_capture: int | None


class RequestRow(NamedTuple):
    """The size of a request whose parts are counted. Those of side calls and failed calls are not."""

    conversation: str
    place: int  # among its conversation's
    span: int
    tokens_a_byte: float
    history_start: int  # in bytes
    cached_bytes: float  # from its start
    written: float  # the share of the rest that was written to the cache


class ChargeRow(NamedTuple):
    """One line of a bill, at list prices. A call's first line also has the dollars that each kind of token costs."""

    span: int
    line: int
    at: int
    run: str
    is_own: bool
    model: str
    requested_model: str
    basis: str
    factor: float
    missing: str  # the parts that have no price, one on each line
    calls: int
    prompt_tokens: int | None
    completion_tokens: int | None
    cached_tokens: int | None
    cache_write_tokens: int | None
    long_write_tokens: int
    cost_usd: float | None
    fresh_rate: float | None = None
    read_rate: float | None = None
    write_rate: float | None = None


class TermsRow(NamedTuple):
    """All that the price of a call depends on, or of a call's part of the agent's own total."""

    span: int
    line: int  # of its first charge
    terms: str  # JSON


class ToolCallRow(NamedTuple):
    span: int
    conversation: str
    asked_by: int | None
    name: str
    server: str | None  # its MCP server
    tool: str  # its name there
    subject: str
    failed: bool
    error: str
    waited: int
    outcome: int | None  # a hash of the call and its result, if it has a result and holds no other tool call


class FileEditRow(NamedTuple):
    """An edit by a tool call that succeeded. Its paths are as the tool gave them."""

    span: int
    line: int
    path: str
    moved_to: str
    is_deletion: bool


class ContextRow(NamedTuple):
    """One stay of a tool's schema or of a large result in a conversation's requests.

    A provider caches a request from its start, so the bytes that a part takes up decide its price.
    """

    number: int
    conversation: str
    kind: str
    name: str
    server: str | None
    tool: str
    span: int | None  # of the tool call that gave the result
    weight: int
    start: int  # of a result, from the history's start
    extent: int  # of a result, or of all the schemas
    first_place: int
    last_place: int | None = None  # None while it stays


class ShareRow(NamedTuple):
    """The tokens that one kind of content has taken so far."""

    basis: str
    category: str
    name: str
    server: str | None
    tool: str
    amount: float


class FindingRow(NamedTuple):
    """One case of something that went wrong or stands out. Those with one `subject` are told together."""

    span: int
    kind: str
    subject: str
    summary: str
    at: int
    shown_span: int  # the step to look at
    times: int = 1
    tokens: int | None = None
    seconds: float | None = None
    details: str = ""  # JSON


class RepeatRow(NamedTuple):
    """A tool call in a loop, or a model call that asked for the loop's tools again."""

    span: int
    loop: int  # its first tool call
    conversation: str


Row = (
    SpanRow
    | TurnRow
    | ModelCallRow
    | RequestRow
    | ChargeRow
    | TermsRow
    | ToolCallRow
    | FileEditRow
    | ContextRow
    | ShareRow
    | FindingRow
    | RepeatRow
)


class Node(Struct, kw_only=True):
    """One span as people see it. Each kind fills the fields that it has, and its JSON leaves out the rest.

    Apart from its ids, times and cost, it is stored as the span's content.
    """

    id: str = ""
    parent: str | None = None
    kind: str
    name: str
    started_at: str = ""
    seconds: float | None = None
    error: str = ""
    details: Json = {}  # what the exporters give as metadata
    call: int | None = None
    incomplete: str = ""
    text: str = ""
    reasoning: str = ""
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    cost_usd: float | None = None
    unpriced: Literal[True] | None = None
    tool_id: str = ""
    arguments: Json = {}
    subject: str = ""
    edits: list[Json] = []
    failed: Literal[True] | None = None
    untimed: Literal[True] | None = None  # how long it ran is not known
    awaits_person: Literal[True] | None = None
    result: str = ""
    role: str = ""
    prompt: str = ""
    injected: Literal[True] | None = None
    answer: str = ""
    subagent_id: str = ""
    summary: str = ""
    data: Json = {}
    children: "list[Node] | None" = None  # only in a tree
    step: str = ""  # It and the fields after it are not in the JSON.
    place_in_reply: int | None = None  # of a tool call, which may have started out of that order
    has_calls: Literal[True] | None = None  # so one of them holds this task's answer too

    def as_json(self) -> Json:
        own = present(asdict(self))
        details: Json = own.pop("details", {})
        for name in ("children", "step", "place_in_reply", "has_calls"):
            own.pop(name, None)
        children = {} if self.children is None else {"children": [child.as_json() for child in self.children]}
        return own | details | children
