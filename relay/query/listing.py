"""Sessions and spend, from the derived tables alone, so that a large store answers as fast as a small one."""

from collections import defaultdict
from dataclasses import asdict, dataclass

from relay.model.money import Sums
from relay.model.times import moment, timestamp
from relay.prices.pricing import Prices
from relay.store import sessions, spend, tags
from relay.store.database import Database
from relay.store.liveness import is_alive
from relay.store.sessions import Filter, StoredSession
from relay.store.spend import Spend
from relay.util.errors import RelayError
from relay.util.jsonio import Json, clean

NOTHING_RECORDED = "no session has been recorded yet. Record one with a command from relay --help, or try relay demo."


@dataclass(kw_only=True)
class _Described:
    id: str
    agent: str
    project: str
    status: str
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
    context_tokens: int | None
    run: str  # the latest of its runs
    runs: list[str]
    tags: list[str]


@dataclass(kw_only=True)
class SessionRow(Sums, _Described):
    """The description comes first in its JSON."""


@dataclass(kw_only=True)
class UsageRow(Sums):
    group: str
    sessions: int = 0
    lost_captures: int = 0  # in those sessions

    def as_json(self, by: str) -> Json:
        sums = asdict(self)
        return {by: sums.pop("group"), "sessions": sums.pop("sessions")} | sums


def session_rows(database: Database, prices: Prices, chosen: Filter, limit: int | None = None) -> list[SessionRow]:
    """The most recently active first."""
    tagged, stored = tags.by_session(database), sessions.newest_first(database, chosen, limit)
    rows = {each.number: _described(database, each, tagged[each.number]) for each in stored}
    for each in spend.of_sessions(database, chosen, limit):
        if each.session in rows:  # else it became one of the newest a moment ago
            rows[each.session].add_charge(prices.overlaid(each.charge))
    return list(rows.values())


def dearest_rows(database: Database, prices: Prices, chosen: Filter, limit: int | None = None) -> list[SessionRow]:
    return sorted(session_rows(database, prices, chosen), key=_by_cost)[:limit]


def _by_cost(sums: Sums) -> tuple[float, int]:
    return -(sums.cost_usd or 0), -(sums.prompt_tokens or 0)


def _described(database: Database, stored: StoredSession, its_tags: list[str]) -> SessionRow:
    summary = stored.summary._asdict()
    ended = summary.pop("ended")
    runs, unseen = list(summary.pop("runs")), list(summary.pop("unseen_calls"))
    if ended is None and is_alive(database.path, stored.run):
        status = "live"
    else:
        status = "interrupted" if ended in (None, "interrupted") else "ended"
    return SessionRow(
        id=stored.id,
        agent=stored.agent,
        project=stored.project,
        status=status,
        started_at=timestamp(stored.started_at),
        updated_at=timestamp(stored.updated_at),
        run=runs[-1] if runs else "",
        runs=runs,
        tags=its_tags,
        unseen_calls=unseen,
        **summary,
    )


def usage_rows(database: Database, prices: Prices, by: str, chosen: Filter) -> tuple[list[UsageRow], UsageRow]:
    """The groups, and their total. Days are local."""
    stored = {each.number: each for each in sessions.newest_first(database, chosen)}
    period = range(chosen.period.start // spend.QUARTER_HOUR * spend.QUARTER_HOUR, chosen.period.stop)
    rows = [row for row in spend.of_sessions(database, chosen) if row.at in period and row.session in stored]
    rows = [row for row in rows if row.was_spent and chosen.run in (None, row.run)]
    groups: defaultdict[str, list[Spend]] = defaultdict(list)
    for row in rows:
        groups[_group_of(row, stored[row.session], by)].append(row)
    listed = [_summed(group, groups[group], stored, prices) for group in sorted(groups)]
    if by not in ("day", "run"):  # a run's id begins with the time of its start
        listed.sort(key=_by_cost)
    return listed, _summed("total", rows, stored, prices)


def with_losses(database: Database, chosen: Filter) -> list[StoredSession]:
    """Those that have no call left are in no sum of spend."""
    return [each for each in sessions.newest_first(database, chosen) if each.summary.lost_captures]


def _group_of(row: Spend, session: StoredSession, by: str) -> str:
    if by == "day":
        return moment(row.at).astimezone().date().isoformat()
    return {"model": row.charge.model, "agent": session.agent, "project": session.project, "run": row.run}[by]


def _summed(group: str, rows: list[Spend], stored: dict[int, StoredSession], prices: Prices) -> UsageRow:
    numbers = {row.session for row in rows}
    lost = sum(stored[number].summary.lost_captures for number in numbers)
    summed = UsageRow(group=group, sessions=len(numbers), lost_captures=lost)
    for number in sorted(numbers):
        summed.note_unseen(stored[number].summary.unseen_calls)
    for row in rows:
        summed.add_charge(prices.overlaid(row.charge))
    return summed


def resolve(database: Database, name: str) -> str:
    """The id of the session that a person means by an id, a unique prefix of one, or `last`."""
    name = clean(name)
    if name == "last":
        found = [each.id for each in sessions.newest_first(database, Filter(), 1)]
    else:
        found = sessions.starting_with(database, name, 6) if name else []
    if len(found) == 1 or name in found:
        return found[0]
    if found:
        raise RelayError(f'"{name}" starts several sessions ({", ".join(found[:5])}). Give more of the id.')
    if name == "last":
        raise RelayError(NOTHING_RECORDED)
    raise RelayError(f'no session\'s id starts with "{name}". List them with: relay sessions')


def resolve_run(database: Database, name: str) -> str:
    """As `resolve`, for a run."""
    name = clean(name)
    if name == "last":
        if run := sessions.latest_run(database):
            return run
        raise RelayError("no run has been recorded yet. Record one with relay run, or try relay demo.")
    found = sessions.runs_starting_with(database, name) if name else []
    if len(found) == 1 or name in found:
        return found[0]
    if found:
        raise RelayError(f'"{name}" starts several runs ({", ".join(found[:5])}). Give more of the id.')
    raise RelayError(f'no run\'s id starts with "{name}". List them with: relay usage --by run')
