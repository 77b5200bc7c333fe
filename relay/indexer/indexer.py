"""The indexer.

It turns the changes to one session's trace into rows. However the session's captures are split into updates, the
stored rows end up the same. A span's own rows are made again whenever it changes. What compares one call with the
calls before it is worked out once, at the call's end.
"""

from collections.abc import Callable, Iterator
from copy import copy

from relay.indexer.cache_misses import cache_miss
from relay.indexer.context import Context, Conversation
from relay.indexer.findings import KnownTool, context_jump, findings_in, update_loops
from relay.indexer.rows import content_of, rows_of
from relay.model.facts import Row, ShareRow, Summary, ToolCallRow
from relay.model.spans import AgentTotal, Compaction, Mark, ModelCall, Segment, SideTask, Span, ToolCall
from relay.model.trace import Event, ForgottenError, Trace
from relay.prices.pricing import Prices
from relay.spec.adapter import Adapter, Adapters
from relay.store import facts, search_index, sessions
from relay.store.database import Database
from relay.store.facts import Versions
from relay.store.search_index import SEARCH_VERSION
from relay.tracker import TRACKER_VERSION
from relay.tracker.spans import Prunable
from relay.util.jsonio import Json
from relay.util.structs import Struct, asdict, field
from relay.util.text import described_tool


def indexed_up_to(database: Database, session: str) -> int:
    """Return how many of a session's captures have rows that an indexer can go on from."""
    stored = facts.versions_of(database, database.number_of(session))
    return stored.indexed if stored.tracker == TRACKER_VERSION and not stored.is_cut_short else 0


class Update(Struct):
    """The rows that have changed since the session had `since` captures."""

    session: str
    agent: str
    project: str
    since: int
    summary: Summary
    prices_version: str
    on_refusal: Callable[[], None]
    rows: list[Row] = []
    contents: dict[int, Json] = {}  # by span

    def apply(self, database: Database) -> None:
        """Write the rows, within a transaction. Writing them twice does no harm."""
        if (number := database.number_of(self.session)) is None:
            return
        stored = facts.versions_of(database, number)
        indexed = indexed_up_to(database, self.session)
        if self.summary.indexed < indexed <= sessions.captures_in(database, self.session):
            return  # Another process has got further.
        if self.since > indexed:
            self.on_refusal()
            return
        if self.since:
            facts.clear_spans(database, number, [span for span in self.contents if span < stored.spans])
        else:
            facts.clear(database, number, kept_contents=self.contents)
        has_words = stored.search == SEARCH_VERSION or not stored.spans
        prices = "" if self.since and stored.prices != self.prices_version else self.prices_version  # "" is a mixture.
        versions = Versions(TRACKER_VERSION, prices, SEARCH_VERSION if has_words else 0)
        facts.save(database, number, self.rows, self.summary.indexed)
        search_index.save(database, number, self.contents, versions.search, stored.spans)
        tools = sorted((row for row in self.rows if isinstance(row, ToolCallRow)), reverse=True)
        for conversation, earliest in {each.conversation: each.span for each in tools}.items():
            update_loops(database, number, conversation, earliest)
        facts.save_summary(database, number, versions, self.summary, self.agent, self.project)


class State(Struct):
    """All that the indexer remembers of the events that it has read."""

    agent: str = ""
    context: Context = field(default_factory=Context)
    conversations: Prunable[Conversation] = field(default_factory=Prunable)
    open_spans: dict[int, Span] = {}
    with_calls: set[int] = set()  # the open tasks that hold a model call


class Indexer:
    """Reads one trace as it grows."""

    def __init__(
        self, trace: Trace, adapters: Adapters, prices: Prices, indexed: int = 0, state: State | None = None
    ) -> None:
        """`indexed` is how many of the session's captures already have their rows. A pruned trace needs a `state`."""
        self._trace = trace
        self._adapters = adapters
        self._prices = prices
        self._start(indexed, state)

    def _start(self, indexed: int, state: State | None = None) -> None:
        if indexed < self._trace.pruned_captures:
            raise ForgottenError("the spans that have no rows")
        self.state = state or State(self._trace.agent)
        self._indexed = indexed
        self._events_read = self._revisions_read = 0
        self._was_refused = False
        self._written_open: dict[int, tuple[list[Row], Json]] = {}
        self._written_shares: set[ShareRow] = set()

    def prune(self) -> None:
        """Forget the conversations that have ended. Call this after an update, just as the tracker is pruned."""
        ongoing = {"", *(span.conversation for span in self.state.open_spans.values())}
        self.state.conversations.keep_only(lambda each: each.name in ongoing)
        self._events_read = self._revisions_read = 0

    def _note_refusal(self) -> None:
        """Note that the store lacks the rows that an update went on from. Any thread may call this."""
        self._was_refused = True

    @property
    def _has_news(self) -> bool:
        return self._trace.captures > self._indexed or self._trace.is_cut_short

    def update(self) -> Update:
        """Return the rows that have changed since the last update, as the trace has them now."""
        trace = self._trace
        if self._was_refused or self.state.agent not in ("", trace.agent):  # Another agent's tools read another way.
            self._start(0)
        self.state.agent, adapter = trace.agent, self._adapters[trace.agent]
        about = trace.id, trace.agent, trace.project, self._indexed, _summary(trace)
        update = Update(*about, self._prices.stamp, self._note_refusal)
        changed = dict(self.state.open_spans)
        for event in trace.events[self._events_read :]:
            rows = list(self._take(event, adapter))
            if event.capture >= self._indexed:
                update.rows += rows
                changed[event.span.index] = event.span
                if isinstance(parent := event.span.parent, ToolCall) and parent.id:  # Its parts decide how it went.
                    changed[parent.index] = parent
        revised = trace.revised[self._revisions_read :]
        changed |= {each.span.index: each.span for each in revised if each.capture >= self._indexed}
        for span in (changed | self.state.open_spans).values():
            self._add_span(update, span, adapter)
        self.state.with_calls &= self.state.open_spans.keys()
        if self._has_news:
            shares = set(self.state.context.share_rows(adapter))
            update.rows += shares - self._written_shares
            self._written_shares = shares
        self._events_read, self._revisions_read = len(trace.events), len(trace.revised)
        self._indexed = max(self._indexed, trace.captures)
        return update

    def _add_span(self, update: Update, span: Span, adapter: Adapter) -> None:
        if isinstance(span, Segment) or not self._has_news:
            return
        rows = [*rows_of(span, adapter, self._prices), *findings_in(span)]
        content = content_of(span, has_calls=span.index in self.state.with_calls)
        if self._written_open.pop(span.index, None) != (rows, content):
            update.rows += rows
            update.contents[span.index] = content
        if span.ended is None:
            self._written_open[span.index] = rows, content

    def _take(self, event: Event, adapter: Adapter) -> Iterator[Row]:
        state, span = self.state, event.span
        if event.is_end:
            state.open_spans.pop(span.index, None)
        elif not isinstance(span, Mark):
            state.open_spans[span.index] = span
        match span:
            case ModelCall() if event.is_end and not span.reply.is_pending:  # It is weighed once it is fetched.
                yield from self._take_call(span, adapter)
            case ModelCall(parent=parent) if parent and parent.index in state.open_spans:
                state.with_calls.add(parent.index)
            case ToolCall() if not event.is_end:
                known = KnownTool(span.index, span.name, described_tool(span.name, span.subject))
                state.context.tools[span.request.id] = known
            case Compaction():
                self._conversation_of(span).compacted_at = span.started
            case AgentTotal():
                state.context.add_total(span)
            case SideTask() if event.is_end:
                state.conversations.pop(span.id, None)

    def _take_call(self, call: ModelCall, adapter: Adapter) -> Iterator[Row]:
        context, conversation = self.state.context, self._conversation_of(call)
        yield from context.add_call(conversation, call, adapter)
        before = conversation.last_call
        if before and (jump := context_jump(before, call, context.tools)):
            yield jump
        if not call.error:
            conversation.last_call = call
            if before and (miss := cache_miss(before, call, conversation.compacted_at, adapter.uncached_prefixes)):
                yield miss

    def _conversation_of(self, span: Span) -> Conversation:
        name, known = span.conversation, self.state.conversations
        return known.get(name) or known.setdefault(name, Conversation(name))


def _summary(trace: Trace) -> Summary:
    """Summarise a trace. A field that it or its totals have is copied, since the trace may change before the write."""
    known: Json = asdict(trace.totals) | asdict(trace) | {"turns": trace.turn_count, "title": _title(trace)}
    copied = {name: copy(known[name]) for name in Summary._fields if name in known}
    started = trace.segments[0].started if trace.segments else 0
    return Summary(indexed=trace.captures, spans=trace.started_spans, started=started, ended=trace.end_reason, **copied)


def _title(trace: Trace) -> str:
    """Return a session's title. One with no turn of a person's says what it holds instead."""
    if trace.title or not trace.calls:
        return trace.title
    if not trace.turns:
        return f"({side} only)" if (side := trace.calls[-1].side) else ""
    return "(subagents only)" if trace.subagents and trace.turn_count == 1 and not trace.turns[0].prompt else ""
