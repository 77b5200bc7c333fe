"""The store's tables. To change them, append a migration: one that has been released is never edited."""

import contextlib
import sqlite3
from collections.abc import Callable

from relay.util.jsonio import dumps, loads

Step = str | Callable[[sqlite3.Connection], None]  # an SQL statement, or a function that runs some


def _create_fact_tables(connection: sqlite3.Connection) -> None:
    from relay.store import fact_tables  # A launch imports this module before the agent starts.

    fact_tables.create(connection)


def _list_outdated_sessions(connection: sqlite3.Connection) -> None:
    """Only a capture's document tells its format, since a later store may hold old captures from a bundle."""
    from relay.store.blobs import DamagedError, decompress  # A launch imports this module, and needs no zstd.

    ends: dict[str, int] = {}
    captures = "SELECT id, position, document FROM captures JOIN sessions ON session = number"
    for session, position, document in connection.execute(captures):
        with contextlib.suppress(DamagedError, ValueError):  # reading the session reports the damage
            if loads(decompress(document)).get("version", 1) == 1:
                ends[session] = max(ends.get(session, 0), position + 1)
    for session, end in ends.items():
        counts = connection.execute("SELECT destination, delivered FROM deliveries WHERE session = ?", (session,))
        connection.execute("INSERT INTO outdated VALUES (?, ?, ?)", (session, end, dumps(dict(counts)).decode()))


MIGRATIONS: list[tuple[Step, ...]] = [
    (
        """CREATE TABLE sessions (
            number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, agent TEXT NOT NULL,
            started_at INTEGER NOT NULL, updated_at INTEGER NOT NULL, captures INTEGER NOT NULL DEFAULT 0,
            run TEXT, indexed INTEGER NOT NULL DEFAULT 0, summary TEXT NOT NULL DEFAULT '{}',
            project TEXT NOT NULL DEFAULT '')""",
        "CREATE INDEX sessions_by_time ON sessions (updated_at)",
        "CREATE INDEX sessions_by_run ON sessions (run) WHERE run IS NOT NULL",
        """CREATE TABLE captures (
            session INTEGER NOT NULL, position INTEGER NOT NULL, kind TEXT NOT NULL, at INTEGER NOT NULL,
            document BLOB NOT NULL)""",
        "CREATE UNIQUE INDEX captures_in_order ON captures (session, position)",
        "CREATE TABLE blobs (id INTEGER PRIMARY KEY AUTOINCREMENT, digest BLOB NOT NULL UNIQUE, data BLOB NOT NULL)",
        """CREATE TABLE uses (
            session INTEGER NOT NULL, blob INTEGER NOT NULL, PRIMARY KEY (session, blob)) WITHOUT ROWID""",
        "CREATE TABLE clues (key BLOB PRIMARY KEY, session TEXT NOT NULL, subagent TEXT NOT NULL) WITHOUT ROWID",
        """CREATE TABLE deliveries (
            session TEXT NOT NULL, destination TEXT NOT NULL, settings TEXT NOT NULL, delivered INTEGER NOT NULL,
            pending INTEGER NOT NULL, PRIMARY KEY (session, destination)) WITHOUT ROWID""",
        "CREATE INDEX deliveries_behind ON deliveries (session) WHERE pending > 0",
        """CREATE TABLE problems (
            run TEXT NOT NULL, kind TEXT NOT NULL, at INTEGER NOT NULL, count INTEGER NOT NULL, cause TEXT NOT NULL,
            PRIMARY KEY (run, kind))""",
        """CREATE TABLE spend (
            session INTEGER NOT NULL, quarter_hour INTEGER NOT NULL, model TEXT NOT NULL, basis TEXT NOT NULL,
            calls INTEGER NOT NULL, prompt INTEGER, completion INTEGER, cache_read INTEGER, cache_write INTEGER,
            cache_write_1h INTEGER, cost REAL, PRIMARY KEY (session, quarter_hour, model, basis)) WITHOUT ROWID""",
        """CREATE TABLE passages (
            id INTEGER PRIMARY KEY AUTOINCREMENT, session INTEGER NOT NULL, scope TEXT NOT NULL, step TEXT NOT NULL,
            kind TEXT NOT NULL, at INTEGER NOT NULL, blob INTEGER NOT NULL)""",
        "CREATE INDEX passages_by_session ON passages (session)",
        """CREATE VIRTUAL TABLE words USING fts5 (
            text, content='', detail=none, columnsize=0, tokenize='unicode61 remove_diacritics 0')""",
    ),
    (
        "ALTER TABLE sessions ADD COLUMN derived INTEGER NOT NULL DEFAULT 0",  # how many captures its rows are from
        "ALTER TABLE sessions ADD COLUMN derived_by TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE sessions ADD COLUMN delivering TEXT",
        """CREATE TRIGGER derived_by_format_1 AFTER UPDATE OF indexed ON sessions
            BEGIN UPDATE sessions SET derived_by = '' WHERE number = new.number; END""",
        """CREATE TABLE cursors (
            session TEXT NOT NULL, destination TEXT NOT NULL, settings TEXT NOT NULL, pending INTEGER NOT NULL,
            captures INTEGER NOT NULL DEFAULT 0, last_event TEXT NOT NULL DEFAULT '',
            PRIMARY KEY (session, destination)) WITHOUT ROWID""",
        "CREATE INDEX cursors_behind ON cursors (session) WHERE pending > 0",
        # How much of a dead run's files is stored. It moves with the captures, so that none is stored twice.
        "CREATE TABLE settling (run TEXT PRIMARY KEY, placed_up_to INTEGER NOT NULL DEFAULT 0) WITHOUT ROWID",
        # Those that had everything. A session's last event was no span, so a count of spans stopped short of it.
        """INSERT INTO cursors SELECT session, destination, settings, 0, captures, ''
            FROM deliveries JOIN sessions ON id = session
            WHERE run IS NULL AND pending = 0 AND indexed <= delivered + (destination LIKE 'openinference %')""",
    ),
    (
        # The keys of the log entries that are stored. They outlast their session, or a log's copy would bring it back.
        "CREATE TABLE entries (key BLOB PRIMARY KEY, session INTEGER NOT NULL) WITHOUT ROWID",
        # By a hash of each session's id, which is all that stays of one that was removed.
        """CREATE TABLE logs (
            session BLOB PRIMARY KEY, stamp TEXT NOT NULL DEFAULT '', is_removed INTEGER NOT NULL DEFAULT 0)
            WITHOUT ROWID""",
    ),
    ("CREATE TABLE tags (session INTEGER NOT NULL, tag TEXT NOT NULL, PRIMARY KEY (session, tag)) WITHOUT ROWID",),
    (
        "DROP TRIGGER derived_by_format_1",
        # Session keys and cursors.
        "ALTER TABLE clues RENAME TO session_keys",
        # The sessions that still have captures of format 1 to upgrade. `delivered` has each destination's count.
        """CREATE TABLE outdated (
            session TEXT PRIMARY KEY, captures INTEGER NOT NULL, delivered TEXT NOT NULL DEFAULT '{}') WITHOUT ROWID""",
        _list_outdated_sessions,
        """INSERT INTO cursors (session, destination, settings, pending)
            SELECT session, destination, settings, pending FROM deliveries WHERE true
            ON CONFLICT (session, destination) DO UPDATE SET pending = max(pending, excluded.pending)""",
        "DROP TABLE deliveries",
        # Captures.
        # How many bytes of each of a dead run's files are stored. A row of `settling` stood for its whole spool.
        "CREATE TABLE run_files (name TEXT PRIMARY KEY, stored_up_to INTEGER NOT NULL) WITHOUT ROWID",
        """INSERT INTO run_files SELECT run || '.unplaced', placed_up_to FROM settling
            UNION SELECT run || '.spool', 1 << 62 FROM settling UNION SELECT run || '.lock', 0 FROM settling""",
        "DROP TABLE settling",
        # Logs. `provisional` has the entries that were stored from the end of a file, where more may come.
        "ALTER TABLE logs ADD COLUMN reader_version INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE logs ADD COLUMN provisional TEXT NOT NULL DEFAULT '{}'",
        "ALTER TABLE logs ADD COLUMN awaits_export INTEGER NOT NULL DEFAULT 0",
        # Checkpoints.
        "CREATE TABLE checkpoints (session INTEGER PRIMARY KEY, captures INTEGER NOT NULL, data BLOB NOT NULL)",
        """CREATE TRIGGER checkpoint_needs_its_captures AFTER DELETE ON captures
            BEGIN DELETE FROM checkpoints WHERE session = old.session; END""",
        # Following.
        """CREATE TABLE log_homes (
            number INTEGER PRIMARY KEY, agent TEXT NOT NULL, path BLOB NOT NULL, is_followed INTEGER NOT NULL DEFAULT 0,
            since INTEGER NOT NULL DEFAULT 0, config_files TEXT NOT NULL DEFAULT '[]',
            synced_at INTEGER NOT NULL DEFAULT 0, UNIQUE (agent, path))""",
        """CREATE TABLE seen_files (
            home INTEGER NOT NULL, mark INTEGER NOT NULL, session INTEGER NOT NULL, due_at INTEGER, opened_at INTEGER,
            PRIMARY KEY (home, mark)) WITHOUT ROWID""",
        "CREATE INDEX seen_files_by_session ON seen_files (home, session)",
        # The sessions lose their derived columns. A removed session's number must never come back.
        "ALTER TABLE sessions RENAME TO old_sessions",
        """CREATE TABLE sessions (
            number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, agent TEXT NOT NULL,
            started_at INTEGER NOT NULL, updated_at INTEGER NOT NULL, captures INTEGER NOT NULL DEFAULT 0,
            run TEXT, project TEXT NOT NULL DEFAULT '', delivering TEXT)""",
        "INSERT INTO sqlite_sequence SELECT 'sessions', seq FROM sqlite_sequence WHERE name = 'old_sessions'",
        """INSERT INTO sessions
            SELECT number, id, agent, started_at, updated_at, captures, run, project, delivering FROM old_sessions""",
        "DROP TABLE old_sessions",
        "CREATE INDEX sessions_by_time ON sessions (updated_at)",
        "CREATE INDEX sessions_by_run ON sessions (run) WHERE run IS NOT NULL",
        "DROP TABLE spend",
        "DROP TABLE passages",
        _create_fact_tables,
    ),
]
VERSION = len(MIGRATIONS)


def version_of(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def migrate(connection: sqlite3.Connection, up_to: int | None = None) -> None:
    """Call inside a transaction, so that a store is upgraded whole or not at all."""
    for steps in MIGRATIONS[version_of(connection) : up_to]:
        for step in steps:
            if isinstance(step, str):
                connection.execute(step)
            else:
                step(connection)
    connection.execute(f"PRAGMA user_version = {up_to or len(MIGRATIONS)}")
