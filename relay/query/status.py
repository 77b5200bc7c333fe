"""A live session in a few figures."""

from dataclasses import dataclass

from relay.query.listing import SessionRow, session_rows
from relay.query.reader import Reader
from relay.spec.policy import CALLS, COST, SESSION, TOKENS
from relay.store import liveness, ownership
from relay.store.sessions import Filter
from relay.util.jsonio import Json, objects


@dataclass
class Status:
    session: SessionRow | None
    budgets: list[Json]  # each with its scope, measure, limit and what is used


def status_of(reader: Reader, name: str | None, port: int | None) -> Status:
    """Describe the named session, or that of the run on `port`, or else the live one that was last active."""
    database, runs = reader.database, liveness.live_runs(reader.database.path)
    at_port = [run for run, notes in runs.items() if notes["port"] == port]
    ids = [reader.resolve(name)] if name else [ownership.latest_of(database, run) for run in at_port or runs]
    rows = [row for each in ids if each for row in session_rows(database, reader.prices, Filter(session=each))]
    row = max(rows, key=lambda each: each.updated_at, default=None)
    run = row.run if row else next(iter(at_port), "")
    return Status(row, [_for_session(each, row) for each in objects(runs.get(run, {}).get("budgets"))])


def _for_session(budget: Json, row: SessionRow | None) -> Json:
    """Put in this session's own figure. A run notes that of its latest session, which may be another."""
    if row is None or budget["scope"] != SESSION:
        return budget
    return budget | {"used": {COST: row.cost_usd or 0, TOKENS: row.tokens, CALLS: row.model_calls}[budget["measure"]]}
