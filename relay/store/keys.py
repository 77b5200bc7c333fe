"""The keys by which attribution finds a session again."""

from relay.store.database import Database


def find(database: Database, key: bytes) -> tuple[str, str] | None:
    """Return the session and the subagent that the key belongs to."""
    row = database.execute("SELECT session, subagent FROM session_keys WHERE key = ?", (key,)).fetchone()
    return (row[0], row[1]) if row else None


def save(database: Database, key: bytes, session: str, subagent: str) -> None:
    database.execute("INSERT OR REPLACE INTO session_keys VALUES (?, ?, ?)", (key, session, subagent))
