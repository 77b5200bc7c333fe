"""Each session's checkpoint, as bytes. A trigger deletes it as soon as any capture of its session is deleted."""

from relay.store.database import Database


def load(database: Database, session: str) -> bytes | None:
    data: bytes | None = database.value("SELECT data FROM checkpoints WHERE session = ?", database.number_of(session))
    return data


def save(database: Database, session: str, captures: int, data: bytes) -> None:
    """Store a checkpoint that was made from exactly the session's captures, unless it has a newer one."""
    database.execute(
        """INSERT INTO checkpoints SELECT number, captures, ? FROM sessions WHERE id = ? AND captures = ?
            ON CONFLICT (session) DO UPDATE SET captures = excluded.captures, data = excluded.data
            WHERE excluded.captures >= checkpoints.captures""",
        (data, session, captures),
    )
