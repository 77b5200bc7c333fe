"""Keeps the tables that lists and search read in step with the captures, from which all of it can be made anew."""

from relay.model.spans import AgentTotal, ModelCall
from relay.model.trace import Trace
from relay.store import passages, spend
from relay.store.database import Database
from relay.store.sessions import Summary
from relay.util.jsonio import dumps


class Update:
    """Brings a session's rows up to its trace as that is now, though the trace may grow before `apply`."""

    def __init__(self, trace: Trace, stamp: str) -> None:
        """Rows that were made under another stamp are made anew."""
        self._trace = trace
        self._stamp = stamp
        self._captures = trace.captures
        self._about = trace.agent, trace.project, dumps(_summary(trace)._asdict()).decode()

    def apply(self, database: Database, *, anew: bool = False) -> None:
        trace, stamp = self._trace, self._stamp
        query = "SELECT number, derived, derived_by FROM sessions WHERE id = ?"
        if (row := database.execute(query, (trace.id,)).fetchone()) is None:
            return
        number, derived, derived_by = row
        is_anew = anew or derived_by != stamp
        if trace.pruned_captures > (0 if is_anew else derived):  # the next report makes the rows from the captures
            return
        if is_anew:
            clear(database, number)
            derived = 0
        if derived > self._captures:  # another process has got further
            return
        for event in trace.events[trace.events_before(derived) : trace.events_before(self._captures)]:
            if event.is_end and isinstance(event.span, ModelCall):
                spend.add(database, number, event.span.started, event.span.run, event.span.pricing)
            elif isinstance(event.span, AgentTotal):
                for correction in event.span.corrections:
                    spend.add(database, number, correction.at, correction.run, correction.pricing)
            passages.add(database, number, event)
        database.execute(
            "UPDATE sessions SET derived = ?, derived_by = ?, agent = ?, project = ?, summary = ? WHERE number = ?",
            (self._captures, stamp, *self._about, number),
        )


def _summary(trace: Trace) -> Summary:
    return Summary(
        title=trace.title,
        model=trace.model,
        ended=trace.end_reason,
        turns=trace.turn_count,
        tool_calls=trace.tool_calls,
        subagents=trace.subagents,
        failed_calls=trace.totals.failed_calls,
        failed_tool_calls=trace.failed_tool_calls,
        side_calls=trace.totals.side_calls,
        lost_captures=trace.lost_captures,
        unseen_calls=trace.totals.unseen_calls,
        context_tokens=trace.context_tokens,
        runs=trace.runs,
    )


def clear(database: Database, session: int) -> None:
    passages.clear(database, session)
    spend.clear(database, session)


def drop_search_index(database: Database) -> None:
    """To make room. Each session's part is made anew when it is next needed."""
    with database.transaction():
        passages.clear_all(database)
        database.execute("UPDATE sessions SET derived_by = ''")


def stale_sessions(database: Database, stamp: str | None) -> list[str]:
    """With no stamp, all of them. Oldest first, since search takes the latest indexed for the newest."""
    query = "SELECT id FROM sessions WHERE derived_by IS NOT ? OR derived != captures ORDER BY updated_at"
    return database.column(query, stamp)
