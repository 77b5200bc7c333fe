"""Sums of tokens and list prices over many sessions. The user's own prices are laid over them afterwards."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from relay.model import facts
from relay.model.money import Charge
from relay.model.usage import Usage
from relay.store.database import Database
from relay.store.sessions import Filter

QUARTER_HOUR = 900_000_000  # Every time zone's midnight falls on one.
# Lines on the same terms may be summed.
_TERMS = "charges.model, requested_model, basis, factor, missing"
_SUMS = """sum(calls), sum(charges.prompt_tokens), sum(charges.completion_tokens), sum(charges.cached_tokens),
    sum(charges.cache_write_tokens), sum(long_write_tokens), sum(cost_usd)"""
_COUNTS = "charges.is_own AND charges.at >= ? AND charges.at < ?"


class Spend(NamedTuple):
    session: int
    folder: str
    at: int  # of its first call
    run: str
    is_own: bool
    charge: Charge

    @property
    def was_spent(self) -> bool:
        return self.is_own and self.charge.basis != "replayed"


def _charge(row: Sequence[Any]) -> Charge:
    model, requested, basis, factor, missing, calls, prompt, completion, read, written, written_long, dollars = row
    usage = Usage(prompt, completion, read, written, cache_write_1h=written_long)
    return Charge(model, basis, usage, dollars, calls, requested, factor, tuple(missing.splitlines()))


def of_sessions(
    database: Database, chosen: Filter, limit: int | None = None, *, period: range | None = None, by_time: bool = False
) -> Iterator[Spend]:
    """Yield the sums for each session and run, and with `by_time` for each quarter of an hour.

    With a `limit`, only the most recently active sessions count.
    """
    selection, values = chosen.selection(limit)
    period = Filter().period if period is None else period
    query = f"""SELECT session, folder, min(at), charges.run, is_own, {_TERMS}, {_SUMS}
        FROM charges JOIN summaries USING (session) WHERE session IN ({selection}) AND at >= ? AND at < ?
        GROUP BY session, folder, {f"at / {QUARTER_HOUR}," * by_time} charges.run, is_own, {_TERMS}
        ORDER BY session, min(span), min(line)"""
    for session, folder, at, run, is_own, *row in database.execute(query, [*values, period.start, period.stop]):
        yield Spend(session, folder, at, run, bool(is_own), _charge(row))


def of_spans(database: Database, session: int, first: int, last: int) -> Iterator[tuple[int, float | None, Charge]]:
    """Yield each line of a range of spans, with its span and the agent's own figure for that call."""
    query = f"""SELECT span, agent_cost, {_TERMS}, {_SUMS} FROM charges LEFT JOIN call_facts USING (session, span)
        WHERE session = ? AND span BETWEEN ? AND ? GROUP BY span, line, agent_cost, {_TERMS} ORDER BY span, line"""
    for span, agent_cost, *row in database.execute(query, (session, first, last)):
        yield span, agent_cost, _charge(row)


def of_loops(database: Database, chosen: Filter, *, only_own: bool) -> Iterator[tuple[int, int, Charge]]:
    """Yield the sums of the calls that asked for a loop's tools again, with the session and the loop."""
    selection, values = chosen.selection()
    sums = _SUMS.replace("sum(cost_usd)", "sum(coalesce(cost_usd, CASE line WHEN 0 THEN agent_cost END))")
    query = f"""SELECT session, loop, {_TERMS}, {sums}
        FROM repeats JOIN charges USING (session, span) JOIN call_facts USING (session, span)
        WHERE session IN ({selection}) AND (charges.is_own OR NOT ?) AND at >= ? AND at < ?
        GROUP BY session, loop, {_TERMS}"""
    for session, loop, *row in database.execute(query, [*values, only_own, chosen.period.start, chosen.period.stop]):
        yield session, loop, _charge(row)


class Miss(NamedTuple):
    session: int
    span_id: str
    details: str
    charge: Charge  # what it cost beyond a hit


def of_cache_misses(database: Database, chosen: Filter, *, only_own: bool) -> Iterator[Miss]:
    """Yield the misses in order. One with a `subject` counts only if the session has seen one of those models cache."""
    selection, values = chosen.selection()
    query = f"""SELECT session, id, details, charges.model, requested_model, factor, tokens,
            coalesce(cache_write_tokens, 0), long_write_tokens, fresh_rate, read_rate, write_rate
        FROM finding_facts AS miss JOIN spans USING (session, span) JOIN charges USING (session, span)
        WHERE session IN ({selection}) AND miss.kind = '{facts.CACHE_MISS}' AND line = 0
            AND (is_own OR NOT ?) AND miss.at >= ? AND miss.at < ?
            AND (subject = '' OR EXISTS (
                SELECT 1 FROM call_facts AS other WHERE other.session = miss.session
                AND (cached_tokens > 0 OR cache_write_tokens > 0) AND instr(subject, ' ' || other.model || ' ')))
        ORDER BY session, span"""
    for row in database.execute(query, [*values, only_own, chosen.period.start, chosen.period.stop]):
        session, span_id, details, model, requested, factor, lost, all_written, long, fresh, read, write = row
        written = min(lost, all_written)
        usage = Usage(0, 0, -lost, written, cache_write_1h=min(written, long))
        dollars = None if fresh == read else (lost - written) * fresh + written * write - lost * read
        yield Miss(session, span_id, details, Charge(model, "catalogue", usage, dollars, 0, requested, factor))


class Carried(NamedTuple):
    """What it cost to send a part of a conversation, call after call."""

    session: int
    name: str
    server: str | None
    tool: str
    span: int | None
    calls: int
    charge: Charge


def of_context(database: Database, chosen: Filter, kind: str) -> Iterator[Carried]:
    """Yield the sums for each stay of a tool's schema, or of a large result.

    The schemas of one request share one stretch of it, so each stretch is summed once, for one byte of it.
    """
    selection, values = chosen.selection()
    stretch = "session, conversation, first_place, last_place, start, extent"
    start = "start + history_start" if kind == facts.RESULTS else "start"
    query = f"""WITH stays AS (
            SELECT session, conversation, first_place, coalesce(last_place, 1 << 62) AS last_place, start, extent,
                name, server, tool, span, weight
            FROM context WHERE kind = '{kind}' AND session IN ({selection})
        ), sent AS (
            SELECT stretch.*, charges.model, requested_model, factor, tokens_a_byte AS tokens,
                fresh_rate, read_rate, write_rate,
                max(0, min(1, (coalesce(call.cached_tokens, 0) / tokens_a_byte - ({start})) / extent)) AS cached,
                min(1, 1.0 * coalesce(call.cache_write_tokens, 0)
                    / max(1, call.prompt_tokens - coalesce(call.cached_tokens, 0))) AS written,
                min(1, 1.0 * long_write_tokens / max(1, coalesce(call.cache_write_tokens, 0))) AS long
            FROM (SELECT DISTINCT {stretch} FROM stays) AS stretch
            CROSS JOIN requests ON (requests.session, requests.conversation) = (stretch.session, stretch.conversation)
                AND place BETWEEN first_place AND last_place
            CROSS JOIN charges ON (charges.session, charges.span, line) = (requests.session, requests.span, 0)
            CROSS JOIN call_facts AS call ON (call.session, call.span) = (requests.session, requests.span)
            WHERE tokens_a_byte > 0 AND {_COUNTS}
        ), sums AS (
            SELECT {stretch}, model, requested_model, factor, count(*) AS calls, sum(tokens) AS tokens,
                sum(tokens * cached) AS read, sum(tokens * (1 - cached) * written) AS written,
                sum(tokens * (1 - cached) * written * long) AS long,
                sum(tokens * (cached * read_rate + (1 - cached) * (written * write_rate + (1 - written) * fresh_rate)))
                    AS dollars
            FROM sent GROUP BY {stretch}, model, requested_model, factor
        )
        SELECT session, name, server, tool, span, calls, model, requested_model, factor, weight * dollars,
            weight * tokens, weight * read, weight * written, weight * long
        FROM sums JOIN stays USING ({stretch})"""
    for row in database.execute(query, [*values, chosen.period.start, chosen.period.stop]):
        model, requested, factor, dollars, *tokens = row[6:]
        prompt, read, written, long = map(round, tokens)
        usage = Usage(prompt, 0, read, written, cache_write_1h=long)
        yield Carried._make((*row[:6], Charge(model, "catalogue", usage, dollars, 0, requested, factor)))


def calls_of_others(database: Database, chosen: Filter) -> int:
    """Count the calls that are not the user's own spend."""
    selection, values = chosen.selection()
    query = f"SELECT sum(calls) FROM charges WHERE session IN ({selection}) AND NOT is_own AND at >= ? AND at < ?"
    return database.value(query, *values, chosen.period.start, chosen.period.stop) or 0
