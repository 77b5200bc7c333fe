"""Sessions and spend, over any number of them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from functools import partial

from relay.model.facts import Summary
from relay.model.money import Charge, Sums
from relay.model.times import moment, timestamp
from relay.prices.pricing import Prices
from relay.store import charges, sessions, tags
from relay.store.charges import Spend
from relay.store.database import Database
from relay.store.liveness import is_alive
from relay.store.sessions import Filter, StoredSession
from relay.util.errors import RelayError
from relay.util.jsonio import Json, clean

_COSTLIEST = 6  # sessions in an overview
NOTHING_RECORDED = "no session has been recorded yet. Record one with a command from relay --help, or try relay demo."


@dataclass(kw_only=True)
class _Described:
    id: str
    agent: str
    project: str
    repository: str
    branch: str
    user: str
    host: str
    name: str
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


_FROM_THE_SUMMARY = [each.name for each in fields(_Described) if each.name in Summary._fields]


@dataclass(kw_only=True)
class SessionRow(Sums, _Described):
    """A session with its totals. The description comes first in its JSON."""


@dataclass(kw_only=True)
class UsageRow(Sums):
    group: str
    sessions: int = 0
    lost_captures: int = 0  # in those sessions

    def as_json(self, by: str) -> Json:
        sums = asdict(self)
        return {by: sums.pop("group"), "sessions": sums.pop("sessions")} | sums


def session_rows(database: Database, prices: Prices, chosen: Filter, limit: int | None = None) -> list[SessionRow]:
    """Return the sessions, the most recently active first."""
    tagged, stored = tags.by_session(database), sessions.newest_first(database, chosen, limit)
    rows = {each.number: _described(database, each, tagged[each.number]) for each in stored}
    for each in charges.of_sessions(database, chosen, limit):
        if each.session in rows:  # else it became one of the newest a moment ago
            rows[each.session].add_charge(_priced(each, prices))
    return list(rows.values())


def costliest_rows(database: Database, prices: Prices, chosen: Filter, limit: int | None = None) -> list[SessionRow]:
    return sorted(session_rows(database, prices, chosen), key=_by_cost)[:limit]


def _priced(spend: Spend, prices: Prices) -> Charge:
    return prices.in_folder(spend.folder).overlaid(spend.charge)


def _by_cost(sums: Sums) -> tuple[float, int]:
    return -(sums.cost_usd or 0), -(sums.prompt_tokens or 0)


def state_of(database: Database, stored: StoredSession) -> str:
    """Return whether a session is live, has ended or was interrupted."""
    if stored.summary.ended is None and is_alive(database.path, stored.run):
        return "live"
    return "interrupted" if stored.summary.ended in (None, "interrupted") else "ended"


def _described(database: Database, stored: StoredSession, its_tags: list[str]) -> SessionRow:
    summary = stored.summary
    return SessionRow(
        id=stored.id,
        agent=stored.agent,
        project=stored.project,
        status=state_of(database, stored),
        started_at=timestamp(stored.started_at),
        updated_at=timestamp(stored.updated_at),
        run=summary.runs[-1] if summary.runs else "",
        tags=its_tags,
        unseen_calls=list(summary.unseen_calls),
        **{name: getattr(summary, name) for name in _FROM_THE_SUMMARY},
    )


def usage_rows(database: Database, prices: Prices, by: str, chosen: Filter) -> tuple[list[UsageRow], UsageRow]:
    """Return the groups of the user's own spend, and their total. Days are local."""
    stored = {each.number: each for each in sessions.newest_first(database, chosen)}
    rows = list(charges.of_sessions(database, chosen, period=chosen.period, by_time=by == "day"))
    rows = [row for row in rows if row.was_spent and row.session in stored and chosen.run in (None, row.run)]
    groups: defaultdict[str, list[Spend]] = defaultdict(list)
    for row in rows:
        groups[_group_of(row, stored[row.session], by)].append(row)
    listed = [_summed(group, groups[group], stored, prices) for group in sorted(groups)]
    if by not in ("day", "run"):  # a run's id begins with the time of its start
        listed.sort(key=_by_cost)
    return listed, _summed("total", rows, stored, prices)


@dataclass
class Overview:
    """What a period cost, and where."""

    total: UsageRow
    days: list[UsageRow]
    projects: list[UsageRow]
    models: list[UsageRow]
    dearest: list[SessionRow]


def overview_of(database: Database, prices: Prices, chosen: Filter) -> Overview:
    days, total = usage_rows(database, prices, "day", chosen)
    projects, models = (usage_rows(database, prices, by, chosen)[0] for by in ("project", "model"))
    return Overview(total, days, projects, models, costliest_rows(database, prices, chosen, _COSTLIEST))


def with_losses(database: Database, chosen: Filter) -> list[StoredSession]:
    """Return the sessions that lost captures. One that has no call left is in no sum of spend."""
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
        summed.add_charge(_priced(row, prices))
    return summed


def resolve(database: Database, name: str) -> str:
    """Return the id of the session that a person means by an id, a unique prefix of one, or `last`."""
    if name != "last":
        return _meant(clean(name), partial(sessions.starting_with, database, limit=6), "session", "relay sessions")
    if not (latest := sessions.newest_first(database, Filter(), 1)):
        raise RelayError(NOTHING_RECORDED)
    return latest[0].id


def resolve_run(database: Database, name: str) -> str:
    """Return the id of the run that a person means, as `resolve` does for a session."""
    if name != "last":
        return _meant(clean(name), partial(sessions.runs_starting_with, database), "run", "relay usage --by run")
    if not (run := sessions.latest_run(database)):
        raise RelayError("no run has been recorded yet. Record one with relay run, or try relay demo.")
    return run


def _meant(prefix: str, starting_with: Callable[[str], list[str]], noun: str, command: str) -> str:
    if not (found := starting_with(prefix) if prefix else []):
        raise RelayError(f'no {noun}\'s id starts with "{prefix}". List them with: {command}')
    if len(found) > 1 and prefix not in found:
        raise RelayError(f'"{prefix}" starts several {noun}s ({", ".join(found[:5])}). Give more of the id.')
    return found[0]
