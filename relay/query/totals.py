"""Sessions with their totals, and spend summed over any number of them."""

from collections import defaultdict
from typing import Any, Self

from relay.model.money import Sums
from relay.model.trace import STILL_RUNNING
from relay.query.reader import Reader
from relay.spec.policy import CALLS, COST, SESSION, TOKENS
from relay.store import charges, liveness, ownership, sessions, tags
from relay.store.charges import Spend
from relay.store.database import Database
from relay.store.sessions import Filter, StoredSession
from relay.util.clock import moment, now, timestamp
from relay.util.jsonio import Json, objects
from relay.util.structs import Struct, to_json

_LIVE = 300_000_000  # how long after its log's last row a session counts as live
_COSTLIEST = 6  # sessions in an overview


class Description(Sums):
    """The fields that a session's row in a list shares with its header. In the JSON they come before its spend."""

    id: str
    agent: str
    project: str
    repository: str
    branch: str
    user: str
    host: str
    name: str
    started_at: str
    updated_at: str
    title: str
    model: str
    turns: int
    tool_calls: int
    subagents: int
    failed_calls: int
    failed_tool_calls: int
    side_calls: int
    lost_captures: int
    run: str  # the latest of its runs
    runs: list[str]

    @classmethod
    def of(cls, session: StoredSession, **others: Any) -> Self:
        """Describe a session. A field that its summary also has is copied from there."""
        summary = session.summary
        copied = {name: value for name, value in summary._asdict().items() if name in cls.__struct_fields__}
        run = summary.runs[-1] if summary.runs else ""
        return cls(id=session.id, agent=session.agent, project=session.project, run=run, **copied, **others)


class SessionRow(Description, kw_only=True):
    status: str
    context_tokens: int | None
    tags: list[str]


def session_rows(reader: Reader, chosen: Filter, limit: int | None = None) -> list[SessionRow]:
    """Return the sessions, the most recently active first."""
    database, tagged = reader.database, tags.by_session(reader.database)
    rows = {
        each.number: SessionRow.of(
            each,
            status=state_of(database, each),
            started_at=timestamp(each.started_at),
            updated_at=timestamp(each.updated_at),
            tags=tagged[each.number],
        )
        for each in sessions.newest_first(database, chosen, limit)
    }
    for each in charges.of_sessions(database, chosen, limit):
        if each.session in rows:  # else it became one of the newest a moment ago
            rows[each.session].add_charge(reader.priced(each.folder, each.charge))
    return list(rows.values())


def costliest_rows(reader: Reader, chosen: Filter, limit: int | None = None) -> list[SessionRow]:
    return sorted(session_rows(reader, chosen), key=_by_cost)[:limit]


def _by_cost(sums: Sums) -> tuple[float, int]:
    return -(sums.cost_usd or 0), -(sums.prompt_tokens or 0)


def state_of(database: Database, stored: StoredSession) -> str:
    """Return whether a session is live or idle, has ended, or was interrupted. A log tells that only by its age."""
    if stored.summary.ended is None and liveness.is_alive(database.path, stored.run):
        return "live"
    if stored.summary.is_imported and (age := now() - stored.updated_at) < STILL_RUNNING:
        return "live" if age < _LIVE else "idle"
    return "interrupted" if stored.summary.ended in (None, "interrupted") else "ended"


class UsageRow(Sums, kw_only=True):
    group: str
    sessions: int = 0
    lost_captures: int = 0  # in those sessions

    def as_json(self, by: str) -> Json:
        sums = to_json(self)
        return {by: sums.pop("group"), "sessions": sums.pop("sessions")} | sums


class OwnSpend:
    """What the user paid for in the chosen sessions, period and run. Only with `by_time` can it be grouped by day."""

    def __init__(self, reader: Reader, chosen: Filter, *, by_time: bool = False) -> None:
        self.sessions = {each.number: each for each in sessions.newest_first(reader.database, chosen)}
        self._priced = reader.priced
        stored = charges.of_sessions(reader.database, chosen, only_spent=True, by_time=by_time)
        self._lines = [line for line in stored if line.session in self.sessions]
        self.total = self._summed("total", self._lines)

    def grouped(self, by: str) -> list[UsageRow]:
        groups: defaultdict[str, list[Spend]] = defaultdict(list)
        for line in self._lines:
            groups[self._group_of(line, by)].append(line)
        rows = [self._summed(group, groups[group]) for group in sorted(groups)]
        return rows if by in ("day", "run") else sorted(rows, key=_by_cost)  # a run's id begins with its time

    def _group_of(self, line: Spend, by: str) -> str:
        if by == "day":
            return moment(line.at).astimezone().date().isoformat()
        session = self.sessions[line.session]
        return {"model": line.charge.model, "agent": session.agent, "project": session.project, "run": line.run}[by]

    def _summed(self, group: str, lines: list[Spend]) -> UsageRow:
        summaries = [self.sessions[number].summary for number in sorted({line.session for line in lines})]
        row = UsageRow(group=group, sessions=len(summaries))
        for summary in summaries:
            row.lost_captures += summary.lost_captures
            row.note_unseen(summary.unseen_calls)
        for line in lines:
            row.add_charge(self._priced(line.folder, line.charge))
        return row


class Overview(Struct):
    """What a period cost, and where."""

    total: UsageRow
    days: list[UsageRow]
    projects: list[UsageRow]
    models: list[UsageRow]
    dearest: list[SessionRow]


def overview_of(reader: Reader, chosen: Filter) -> Overview:
    spend = OwnSpend(reader, chosen, by_time=True)
    days, projects, models = map(spend.grouped, ("day", "project", "model"))
    return Overview(spend.total, days, projects, models, costliest_rows(reader, chosen, _COSTLIEST))


def status_of(reader: Reader, name: str | None, port: int | None) -> tuple[SessionRow | None, list[Json]]:
    """Return a session and its budgets: the named one, that of the run on `port`, or else the latest live one."""
    database, runs = reader.database, liveness.live_runs(reader.database.path)
    at_port = [run for run, notes in runs.items() if notes["port"] == port]
    ids = [reader.resolve(name)] if name else [ownership.latest_of(database, run) for run in at_port or runs]
    if not (name or at_port):  # A session that is followed in its log has no run.
        ids += [each.id for each in sessions.newest_first(database, Filter(), 1) if state_of(database, each) == "live"]
    rows = [row for each in ids if each for row in session_rows(reader, Filter(session=each))]
    row = max(rows, key=lambda each: each.updated_at, default=None)
    run = row.run if row else next(iter(at_port), "")
    return row, [_for_session(each, row) for each in objects(runs.get(run, {}).get("budgets"))]


def _for_session(budget: Json, row: SessionRow | None) -> Json:
    """Return a budget with this session's own use of it. A run notes only its latest session's."""
    if row is None or budget["scope"] != SESSION:
        return budget
    return budget | {"used": {COST: row.cost_usd or 0, TOKENS: row.tokens, CALLS: row.model_calls}[budget["measure"]]}
