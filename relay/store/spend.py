"""Tokens and list prices, summed by session, run, time and model. The user's prices are laid over them when read."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from relay.model.money import Charge, Pricing
from relay.model.usage import Usage
from relay.store.database import Database
from relay.store.sessions import Filter
from relay.util.jsonio import dumps, loads

QUARTER_HOUR = 900_000_000  # every time zone's midnight falls on one
_SUMMED = ("calls", "prompt", "completion", "cache_read", "cache_write", "cache_write_1h", "cost")
_DEFAULT_TERMS = ("", "", 1, (), "")
_ADD = """
    INSERT INTO spend VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (session, quarter_hour, model, basis) DO UPDATE SET {}
""".format(", ".join(f"{name} = coalesce({name} + excluded.{name}, {name}, excluded.{name})" for name in _SUMMED))


class Spend(NamedTuple):
    session: int
    at: int
    charge: Charge
    run: str

    @property
    def was_spent(self) -> bool:
        return self.charge.basis != "replayed"


def add(database: Database, session: int, at: int, run: str, pricing: Pricing) -> None:
    for charge in pricing.listed:
        usage = charge.usage
        tokens = usage.prompt, usage.completion, usage.cache_read, usage.cache_write, usage.long_cache_write
        key = session, at // QUARTER_HOUR, charge.model, _terms(charge, run)
        database.execute(_ADD, (*key, charge.calls, *tokens, charge.dollars))


def _terms(charge: Charge, run: str) -> str:
    """The table can gain no column while a relay of format 1 may be writing to it, so these share `basis`."""
    return dumps([charge.basis, charge.requested_model, charge.factor, charge.missing, run]).decode()


def _read_terms(stored: str) -> list[Any]:
    """An older relay writes fewer, and format 1 a bare basis. Such rows last only while its run does."""
    terms = loads(stored) if stored.startswith("[") else [stored]
    return [*terms, *_DEFAULT_TERMS[len(terms) :]]


def clear(database: Database, session: int) -> None:
    database.execute("DELETE FROM spend WHERE session = ?", (session,))


def of_sessions(database: Database, chosen: Filter, limit: int | None = None) -> Iterator[Spend]:
    """With a `limit`, of the most recently active."""
    where, values = chosen.sql()
    selection = f"SELECT number FROM sessions WHERE {where} ORDER BY updated_at DESC LIMIT ?"
    for row in database.execute(f"SELECT * FROM spend WHERE session IN ({selection})", [*values, limit or -1]):
        session, quarter_hour, model, terms, calls, prompt, completion, read, written, written_long, dollars = row
        basis, requested, factor, missing, run = _read_terms(terms)
        usage = Usage(prompt, completion, read, written, cache_write_1h=written_long)
        charge = Charge(model, basis, usage, dollars, calls, requested, factor, tuple(missing))
        yield Spend(session, quarter_hour * QUARTER_HOUR, charge, run)
