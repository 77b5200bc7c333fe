"""Sums of tokens and list prices over many sessions. The user's own prices are laid over them afterwards."""

import sys
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from relay.model import facts
from relay.model.money import Charge
from relay.model.usage import Usage
from relay.store.database import Database
from relay.store.sessions import LATEST, Filter
from relay.store.spans import STRETCH, Stretch

_QUARTER_HOUR = 900_000_000  # Every time zone's midnight falls on one.
# Lines on the same terms may be summed.
_TERMS = "charges.model, requested_model, basis, factor, missing"
_TOKENS = """sum(calls), sum(charges.prompt_tokens), sum(charges.completion_tokens), sum(charges.cached_tokens),
    sum(charges.cache_write_tokens), sum(long_write_tokens)"""
# A chosen session may also have calls outside the filter's period and run.
_WITHIN = f"""charges.at >= coalesce(:since, 0) AND charges.at < coalesce(:until, {sys.maxsize})
    AND charges.run = coalesce(:run, charges.run)"""
_SPENT = f"charges.is_own AND basis != 'replayed' AND {_WITHIN}"
_FOLDER = "(SELECT folder FROM summaries WHERE session = charges.session)"  # whose settings may hold prices


class Spend(NamedTuple):
    session: int
    folder: str
    at: int  # of its first call
    run: str
    charge: Charge


def _charge(row: Sequence[Any]) -> Charge:
    model, requested, basis, factor, missing, calls, prompt, completion, read, written, written_long, dollars = row
    usage = Usage(prompt, completion, read, written, cache_write_1h=written_long)
    return Charge(model, basis, usage, dollars, calls, requested, factor, tuple(missing.splitlines()))


def of_sessions(
    database: Database, chosen: Filter, limit: int | None = None, *, only_spent: bool = False, by_time: bool = False
) -> Iterator[Spend]:
    """Yield the sums for each session and run, and with `by_time` for each quarter of an hour.

    A `limit` keeps the most recently active sessions. Here and below, `only_spent` keeps the calls that the user paid
    for in the filter's period and run.
    """
    query = f"""SELECT session, {_FOLDER}, min(at), run, {_TERMS}, {_TOKENS}, sum(cost_usd) FROM charges
        WHERE session IN ({chosen.selection} {LATEST}) AND {_SPENT if only_spent else "TRUE"}
        GROUP BY session, {f"at / {_QUARTER_HOUR}," * by_time} run, {_TERMS}
        ORDER BY session, min(span), min(line)"""
    for session, folder, at, run, *row in database.execute(query, chosen.parameters(limit)):
        yield Spend(session, folder, at, run, _charge(row))


def of_spans(database: Database, session: int, first: int, last: int) -> Iterator[tuple[int, float | None, Charge]]:
    """Yield each line of a range of spans, with its span and the agent's own figure for that call."""
    query = f"""SELECT span, agent_cost, {_TERMS}, {_TOKENS}, sum(cost_usd)
        FROM charges LEFT JOIN call_facts USING (session, span)
        WHERE session = ? AND span BETWEEN ? AND ? GROUP BY span, line, agent_cost, {_TERMS} ORDER BY span, line"""
    for span, agent_cost, *row in database.execute(query, (session, first, last)):
        yield span, agent_cost, _charge(row)


def of_loops(database: Database, chosen: Filter, *, only_spent: bool) -> Iterator[tuple[tuple[int, int], str, Charge]]:
    """Yield the sums of the calls that asked for a loop's tools again, with their session and loop, and the folder."""
    query = f"""SELECT session, loop, {_FOLDER}, {_TERMS}, {_TOKENS},
            sum(coalesce(cost_usd, CASE line WHEN 0 THEN agent_cost END))
        FROM repeats JOIN charges USING (session, span) JOIN call_facts USING (session, span)
        WHERE session IN ({chosen.selection}) AND {_SPENT if only_spent else "TRUE"}
        GROUP BY session, loop, {_TERMS}"""
    for session, loop, folder, *row in database.execute(query, chosen.parameters()):
        yield (session, loop), folder, _charge(row)


class Miss(NamedTuple):
    session: int
    folder: str
    span_id: str
    details: str
    charge: Charge  # what it cost beyond a hit


def of_cache_misses(database: Database, chosen: Filter, *, only_spent: bool) -> Iterator[Miss]:
    """Yield the misses in order. One with a `subject` counts only if the session has seen one of those models cache."""
    query = f"""SELECT session, {_FOLDER}, subject, id, details, charges.model, requested_model, factor, tokens,
            coalesce(cache_write_tokens, 0), long_write_tokens, fresh_rate, read_rate, write_rate
        FROM finding_facts AS miss JOIN spans USING (session, span) JOIN charges USING (session, span)
        WHERE session IN ({chosen.selection}) AND miss.kind = '{facts.CACHE_MISS}' AND line = 0
            AND {_SPENT if only_spent else "TRUE"}
        ORDER BY session, span"""
    caching_models = cache(partial(_caching_models, database))
    for session, folder, subject, span_id, details, *row in database.execute(query, chosen.parameters()):
        if subject and not any(f" {each} " in subject for each in caching_models(session)):
            continue
        model, requested, factor, lost, all_written, long, fresh, read, write = row
        written = min(lost, all_written)
        usage = Usage(0, 0, -lost, written, cache_write_1h=min(written, long))
        dollars = None if fresh == read else (lost - written) * fresh + written * write - lost * read
        yield Miss(session, folder, span_id, details, Charge(model, "catalogue", usage, dollars, 0, requested, factor))


def _caching_models(database: Database, session: int) -> list[str]:
    query = "SELECT DISTINCT model FROM call_facts WHERE session = ? AND (cached_tokens > 0 OR cache_write_tokens > 0)"
    return database.column(query, session)


def of_stretches(database: Database, chosen: Filter, kind: str) -> Iterator[tuple[Stretch, str, Charge]]:
    """Yield what it cost to send each large result or set of tool schemas call after call, with its folder."""
    start = "start + history_start" if kind == facts.RESULTS else "start"
    # SQLite keeps the order of a CROSS JOIN. By itself it would go through every charge for each stretch.
    query = f"""WITH stretches AS (
            SELECT DISTINCT {STRETCH}, last_place, extent
            FROM context WHERE kind = '{kind}' AND session IN ({chosen.selection})
        ), sent AS (
            SELECT stretches.*, model, requested_model, factor, extent * tokens_a_byte AS tokens,
                fresh_rate, read_rate, write_rate, written,
                {_share(f"cached_bytes - ({start})", "extent")} AS cached,
                {_share("long_write_tokens", "cache_write_tokens")} AS long
            FROM stretches CROSS JOIN requests CROSS JOIN charges
            WHERE (requests.session, requests.conversation) = (stretches.session, stretches.conversation)
                AND place BETWEEN first_place AND coalesce(last_place, {sys.maxsize})
                AND (charges.session, charges.span, line) = (requests.session, requests.span, 0)
                AND tokens_a_byte > 0 AND {_SPENT}
        )
        SELECT {STRETCH}, {_FOLDER}, count(*), model, requested_model, factor,
            sum(tokens * (cached * read_rate + (1 - cached) * (written * write_rate + (1 - written) * fresh_rate))),
            sum(tokens), sum(tokens * cached), sum(tokens * (1 - cached) * written),
            sum(tokens * (1 - cached) * written * long)
        FROM sent AS charges GROUP BY {STRETCH}, model, requested_model, factor"""
    for row in database.execute(query, chosen.parameters()):
        folder, calls, model, requested, factor, dollars, *tokens = row[4:]
        prompt, read, written, long = map(round, tokens)
        usage = Usage(prompt, 0, read, written, cache_write_1h=long)
        yield row[:4], folder, Charge(model, "catalogue", usage, dollars, calls, requested, factor)


def _share(part: str, whole: str) -> str:
    """Return SQL for a ratio that is held between 0 and 1, and is 0 if the part is unknown."""
    return f"CASE WHEN {part} > 0 THEN CASE WHEN {part} < {whole} THEN 1.0 * ({part}) / ({whole}) ELSE 1 END ELSE 0 END"


def calls_of_others(database: Database, chosen: Filter) -> int:
    """Count the calls that are not the user's own spend."""
    query = f"SELECT sum(calls) FROM charges WHERE session IN ({chosen.selection}) AND NOT is_own AND {_WITHIN}"
    return database.execute(query, chosen.parameters()).fetchone()[0] or 0


def calls_in(database: Database, session: str) -> int:
    return database.value("SELECT sum(calls) FROM charges WHERE session = ?", database.number_of(session)) or 0
