"""Replaces a damaged store with one that holds all that could be salvaged.

A marker file beside the store keeps every process from writing while that goes on. Once the new store is whole, the
marker also holds the outcome. So whichever process next finds the marker can finish a repair that was killed.

Indexes and derived tables are never read, so damage to them costs nothing. Captures keep their positions, so export
cursors stay valid.
"""

import contextlib
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from relay.model.captures import Attribution, GapCapture
from relay.store import problems, schema
from relay.store.blobs import DamagedError, Unpacker, blobs_by_level, is_in_block, is_intact
from relay.store.captures import document_of
from relay.store.database import Database
from relay.store.location import check_version, inode_of, is_corruption, repair_marker, side_file
from relay.store.pages import Pages, Record
from relay.util.clock import now
from relay.util.errors import RelayError
from relay.util.files import write_atomically
from relay.util.jsonio import Json, dumps_exact, loads, parse_object
from relay.util.locks import locked_file
from relay.util.structs import Struct
from relay.util.text import plural

# The tables of every format that are not derived, each with what a user knows its rows as.
KEPT_TABLES = {
    "sessions": "sessions",
    "captures": "captures",
    "blobs": "stored texts",
    "tags": "tags",
    "cursors": "export positions",
    "deliveries": "export positions",
    "outdated": "export positions",
    "session_keys": "keys of resumable sessions",
    "clues": "keys of resumable sessions",
    "logs": "marks of imported and removed sessions",
    "entries": "marks of imported and removed sessions",
    "log_homes": "notes on which logs are followed",
    "run_files": "notes on killed runs",
    "settling": "notes on killed runs",
    "problems": "notes for doctor",
}
_TYPES = {"INT": int, "INTEGER": int, "TEXT": str, "BLOB": bytes, "REAL": float | int}
_SUFFIXES = ("-wal", "-shm", "-journal", "")
_SESSIONS_NAMED = 5
_MOST_HOLES = 100_000  # in one session. A position beyond that is itself damaged.


def repair(path: Path, inode: int | None, before_waiting: Callable[[], None] = lambda: None) -> str:
    """Repair the store, and return what to tell the user. Return "" if it is no longer the file with this inode."""
    marker, new = repair_marker(path), side_file(path, ".new")
    with locked_file(path.with_name("repair.lock"), before_waiting):
        if not marker.exists() and (inode is None or inode_of(path) != inode):
            return ""
        marker.touch(0o600)
        if not (outcome := parse_object(marker.read_bytes())):
            try:
                outcome = _build(path, new)
                write_atomically(marker, [dumps_exact(outcome)])
            except (OSError, sqlite3.Error) as error:
                advice = "It was left as it is. A repair needs free space of up to twice the store's size."
                raise RelayError(f"{path} is damaged, and could not be repaired: {error}. {advice}") from error
            finally:
                if not marker.stat().st_size:
                    _move(new, None)
                    marker.unlink()
        if new.exists():
            _move(path, path.with_name(outcome["kept_as"]) if outcome["kept_as"] else None)
            new.rename(path)
        marker.unlink()
        return str(outcome["message"])


def _build(path: Path, new: Path) -> Json:
    _await_last_writer(path)
    _move(new, None)
    with contextlib.closing(Database(new, migrates=False)) as target:
        lost = salvage(path, target)
        message = f"repaired {path}: {plural(target.value('SELECT count(*) FROM sessions'), 'session')} kept"
        kept_as = ""
        if lost:
            kept_as = f"{path.name}.corrupt-{time.strftime('%Y%m%d-%H%M%S')}-{inode_of(path)}"
            message += f". Lost: {lost}. The damaged file is kept beside it as {kept_as}."
            problems.save(target, kept_as, now(), problems.Problem("data lost to damage", 1, message))
        else:
            message += ", and nothing was lost."
        target.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # unlike closing, this raises if the disk is full
    return {"message": message, "kept_as": kept_as}


def _await_last_writer(path: Path) -> None:
    """Wait for a transaction that began before the marker was there."""
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=30)) as connection:
            connection.execute("BEGIN IMMEDIATE")
    except sqlite3.Error as error:
        if not is_corruption(error):
            raise


def _move(path: Path, to: Path | None) -> None:
    """Rename a store with its side files, or with None delete them."""
    for suffix in _SUFFIXES:
        with contextlib.suppress(FileNotFoundError):
            if to:
                side_file(path, suffix).rename(side_file(to, suffix))
            else:
                side_file(path, suffix).unlink()


class _Table:
    """Tells the records of one table by their types, and turns them into its rows."""

    def __init__(self, database: Database, name: str) -> None:
        self.name = name
        definition = database.value("SELECT sql FROM sqlite_master WHERE name = ?", name) or ""
        self._has_rowid = "WITHOUT ROWID" not in definition
        columns = database.execute(f'SELECT name, type, "notnull", dflt_value, pk FROM pragma_table_info({name!r})')
        # A table without rowids stores the columns of its key first.
        self._columns = sorted(columns, key=lambda column: 0 if self._has_rowid else column[4] or 99)

    def row(self, record: Record | None) -> Json | None:
        """Return the record's values by column, or None if it is not of this table."""
        if not record or (record.rowid is not None) != self._has_rowid or len(record.values) > len(self._columns):
            return None
        row: Json = {}
        for index, (name, kind, is_required, default, key) in enumerate(self._columns):
            if index >= len(record.values):  # the column may have been added after the row
                if not self._has_rowid or (is_required and default is None):
                    return None
            elif self._has_rowid and key and kind == "INTEGER":
                row[name] = record.rowid
            elif isinstance(record.values[index], _TYPES.get(kind.upper(), ())):
                row[name] = record.values[index]
            elif record.values[index] is None and not is_required:
                row[name] = None
            else:
                return None
        return row


def salvage(damaged: Path, target: Database) -> str:
    """Fill an empty store from a damaged one, which is only read. Return what was lost, if anything."""
    with damaged.open("rb", buffering=0) as file:
        pages = Pages(file, side_file(damaged, "-wal"))
        check_version(damaged, pages.user_version)
        roots = _roots(pages, target)
        target.migrate(pages.user_version or _format_with(set(roots)))
        with target.transaction():
            damaged_tables = _copy_tables(pages, roots, target)
            losses = _mend(target)
    target.migrate()
    # A session's row counts its captures and they name their blobs, so those losses are known exactly.
    unknown = damaged_tables - {"sessions", "captures", "blobs"}
    if {"sessions", "captures"} <= damaged_tables:
        unknown.add("sessions")
    perhaps = ", ".join(sorted({KEPT_TABLES[table] for table in unknown}))
    return "; ".join(filter(None, [losses.describe(), perhaps and f"perhaps some {perhaps}"]))


def _copy_tables(pages: Pages, roots: dict[str, int], target: Database) -> set[str]:
    """Copy the rows of each kept table, and return the names of those that may lack some."""
    trees = {name: pages.tree(root) for name, root in roots.items()}
    damaged, damaged_derived = [], []
    for name in target.column("SELECT name FROM sqlite_master WHERE type = 'table'"):
        table = _Table(target, name)
        numbers, is_whole = trees.get(name, ([], False))
        if name in KEPT_TABLES and not (_copy(pages.records(numbers), table, target) and is_whole):
            damaged.append(table)
        elif not is_whole:
            damaged_derived.append(table)
    # The pages below a lost one belong to no tree now, so their rows are known only by their types.
    # One that could as well be a derived table's is left out, since it might put a falsehood in the record.
    claimed = pages.free().union(*(numbers for numbers, _ in trees.values()))
    strays = [number for number in range(2, pages.count + 1) if number not in claimed]
    for table in damaged:
        fitting = filter(table.row, pages.records(strays))
        _copy((each for each in fitting if not any(other.row(each) for other in damaged_derived)), table, target)
    return {table.name for table in damaged}


def _roots(pages: Pages, target: Database) -> dict[str, int]:
    """Return the root page of each table and index that the damaged schema still lists."""
    numbers, is_whole = pages.tree(1)
    free, listing = pages.free(), _Table(target, "sqlite_master")
    others = () if is_whole else (number for number in range(2, pages.count + 1) if number not in free)
    rows = map(listing.row, pages.records(chain(others, numbers)))
    return {row["name"]: row["rootpage"] for row in rows if row and row.get("rootpage")}


def _format_with(names: set[str]) -> int:
    """Return the format whose tables and indexes are most like these, for a store that has lost its header."""
    differences = {}
    with contextlib.closing(sqlite3.connect(":memory:")) as probe:
        for version in range(1, schema.VERSION + 1):
            schema.migrate(probe, version)
            known = {name for (name,) in probe.execute("SELECT name FROM sqlite_master")}
            differences[version] = len(names - known), len(known - names)
    return min(reversed(differences), key=differences.__getitem__) if names else schema.VERSION


def _copy(records: Iterable[Record | None], table: _Table, target: Database) -> bool:
    """Insert the records that are rows of the table. Return whether all of them were."""
    is_whole = True
    for row in map(table.row, records):
        if row:
            places = ", ".join("?" * len(row))
            target.execute(f"INSERT OR IGNORE INTO {table.name} ({', '.join(row)}) VALUES ({places})", [*row.values()])
        else:
            is_whole = False
    return is_whole


class _Losses(Struct):
    captures: int = 0
    blobs: set[int] = set()
    sessions: set[str] = set()  # that lack those captures or blobs

    def describe(self) -> str:
        counts = {"capture": self.captures, "stored text": len(self.blobs)}
        lost = " and ".join(plural(number, noun) for noun, number in counts.items() if number)
        names = ", ".join(sorted(self.sessions)[:_SESSIONS_NAMED])
        more = ", …" if len(self.sessions) > _SESSIONS_NAMED else ""
        return f"{lost}, marked in {plural(len(self.sessions), 'session')} ({names}{more})" if self.sessions else lost


def _mend(target: Database) -> _Losses:
    """Make the copied rows agree with each other."""
    losses = _Losses()
    target.connection.create_function("is_intact", 2, is_intact)
    target.execute("DELETE FROM blobs WHERE NOT is_intact(digest, data)")
    for number in target.column("SELECT number FROM sessions UNION SELECT session FROM captures"):
        _mend_session(target, number, losses)
    target.execute("DELETE FROM blobs WHERE id NOT IN (SELECT blob FROM uses)")
    # Documents still name the lost blobs, and log entries name removed sessions, so neither number may return.
    _reserve_up_to(target, "blobs", max(losses.blobs, default=0))
    if target.value("SELECT 1 FROM sqlite_master WHERE name = 'entries'"):
        _reserve_up_to(target, "sessions", target.value("SELECT max(session) FROM entries") or 0)
    return losses


def _mend_session(target: Database, number: int, losses: _Losses) -> None:
    """Note which blobs the session uses, mend its row from its captures, and put a gap in each of its holes."""
    times: dict[int, int] = {}  # of its readable captures, by position
    named = Counter[tuple[str, str]]()  # how many of them name each session and agent
    blobs: dict[int, int | None] = {}  # each with its row, unless it is lost
    unpacker = Unpacker(target.connection)
    for position, at, document in _readable_captures(target, unpacker, number, blobs):
        times[position] = at
        named[document["placement"].get("session"), document["placement"].get("agent", "")] += 1
        _follow_references(unpacker, document, blobs)
    for (session, agent), _ in named.most_common(1):
        row = number, session, agent, min(times.values()), max(times.values())
        insert = "INSERT OR IGNORE INTO sessions (number, id, agent, started_at, updated_at) VALUES (?, ?, ?, ?, ?)"
        target.execute(insert, row)
        target.execute("UPDATE OR IGNORE sessions SET id = ? WHERE number = ?", (session, number))
    query = "SELECT id, agent, started_at, captures FROM sessions WHERE number = ?"
    if (stored := target.execute(query, (number,)).fetchone()) is None:
        losses.captures += target.execute("DELETE FROM captures WHERE session = ?", (number,)).rowcount
        return
    session, agent, at, count = stored
    count = max((end for end in (count, *(each + 1 for each in times)) if end < len(times) + _MOST_HOLES), default=0)
    for position in range(count):
        at = times.get(position, at)
        if position not in times:
            cause = "the store was damaged"
            gap = GapCapture(at=at, attribution=Attribution(session, agent), number=1, what="capture", cause=cause)
            values = number, position, gap.kind, at, target.packer.document(number, document_of(gap))
            target.execute("INSERT OR REPLACE INTO captures VALUES (?, ?, ?, ?, ?)", values)
            losses.captures += 1
            losses.sessions.add(session)
    target.execute("DELETE FROM captures WHERE session = ? AND position NOT BETWEEN 0 AND ?", (number, count - 1))
    target.execute("UPDATE sessions SET captures = ? WHERE number = ?", (count, number))
    used = [(number, row) for row in set(blobs.values()) if row]
    target.connection.executemany("INSERT OR IGNORE INTO uses VALUES (?, ?)", used)
    if lost := {blob for blob, row in blobs.items() if row is None}:
        losses.blobs |= lost
        losses.sessions.add(session)


def _readable_captures(
    target: Database, unpacker: Unpacker, number: int, blobs: dict[int, int | None]
) -> Iterator[tuple[int, int, Json]]:
    query = "SELECT position, at, document FROM captures WHERE session = ? ORDER BY position"
    for position, at, data in target.execute(query, (number,)):
        with contextlib.suppress(DamagedError, ValueError):
            document = unpacker.packed(data)
            if is_in_block(data):
                blobs[int(data)] = unpacker.stored(int(data)).row
            if isinstance(document, dict) and {"placement", "data"} <= document.keys():
                yield position, at, document


def _follow_references(unpacker: Unpacker, packed: Any, found: dict[int, int | None]) -> None:
    """Add to `found` each blob that the value refers to, directly or through other blobs."""
    for blob in chain.from_iterable(blobs_by_level(packed)):
        if blob not in found:
            found[blob] = None
            with contextlib.suppress(DamagedError):
                found[blob], data, _ = unpacker.stored(blob)
                _follow_references(unpacker, loads(data), found)


def _reserve_up_to(target: Database, table: str, number: int) -> None:
    reached = target.value("SELECT seq FROM sqlite_sequence WHERE name = ?", table) or 0
    target.execute("DELETE FROM sqlite_sequence WHERE name = ?", (table,))
    target.execute("INSERT INTO sqlite_sequence VALUES (?, ?)", (table, max(reached, number)))
