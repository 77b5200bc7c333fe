"""Keeps the tables that lists and search read in step with the captures, from which all of it can be made anew."""

from relay.model.spans import AgentTotal, ModelCall
from relay.model.trace import Record
from relay.store import passages, spend
from relay.store.database import Database
from relay.store.sessions import Summary
from relay.util.jsonio import dumps


class Update:
    """Brings a session's rows up to its record as that is now, though the record may grow before `apply`."""

    def __init__(self, record: Record, stamp: str) -> None:
        """Rows that were made under another stamp are made anew."""
        self._record = record
        self._stamp = stamp
        self._captures = record.captures
        self._about = record.agent, record.project, dumps(_summary(record)._asdict()).decode()

    def apply(self, database: Database, *, anew: bool = False) -> None:
        record, stamp = self._record, self._stamp
        query = "SELECT number, derived, derived_by FROM sessions WHERE id = ?"
        if (row := database.execute(query, (record.id,)).fetchone()) is None:
            return
        number, derived, derived_by = row
        is_anew = anew or derived_by != stamp
        if record.shed_captures > (0 if is_anew else derived):  # the next report makes the rows from the captures
            return
        if is_anew:
            clear(database, number)
            derived = 0
        if derived > self._captures:  # another process has got further
            return
        for event in record.events[record.events_before(derived) : record.events_before(self._captures)]:
            if event.is_end and isinstance(event.scope, ModelCall):
                spend.add(database, number, event.scope.started, event.scope.run, event.scope.pricing)
            elif isinstance(event.scope, AgentTotal):
                for correction in event.scope.corrections:
                    spend.add(database, number, *correction)
            passages.add(database, number, event)
        database.execute(
            "UPDATE sessions SET derived = ?, derived_by = ?, agent = ?, project = ?, summary = ? WHERE number = ?",
            (self._captures, stamp, *self._about, number),
        )


def _summary(record: Record) -> Summary:
    return Summary(
        title=record.title,
        model=record.model,
        ended=record.end_reason,
        turns=len(record.turns),
        tool_calls=record.tool_calls,
        subagents=record.subagents,
        failed_calls=record.totals.failed_calls,
        failed_tool_calls=record.failed_tool_calls,
        side_calls=record.totals.side_calls,
        lost_captures=record.lost_captures,
        unseen_calls=record.totals.unseen_calls,
        context_tokens=record.context_tokens,
        runs=record.runs,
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
