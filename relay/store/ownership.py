"""Keeps track of which run is recording each session. Only that run may close it."""

from relay.store.database import Database
from relay.store.liveness import is_alive, runs_with_files


def is_others(database: Database, session: str, run: str) -> bool:
    """Return whether the session is stored, and is not this run's."""
    return bool(database.value("SELECT run IS NOT ? FROM sessions WHERE id = ?", run, session))


def is_recorded_by_another(database: Database, session: str, run: str) -> bool:
    return database.value("SELECT run FROM sessions WHERE id = ?", session) not in (None, run)


def owned_by(database: Database, run: str, limit: int = -1) -> list[str]:
    return database.column("SELECT id FROM sessions WHERE run = ? LIMIT ?", run, limit)


def latest_of(database: Database, run: str) -> str:
    return database.value("SELECT id FROM sessions WHERE run = ? ORDER BY updated_at DESC", run) or ""


def recently_active(database: Database, run: str, limit: int) -> list[tuple[str, int]]:
    """Return the run's latest sessions, each with the number of its captures."""
    query = "SELECT id, captures FROM sessions WHERE run = ? ORDER BY updated_at DESC LIMIT ?"
    return database.execute(query, (run, limit)).fetchall()


def release(database: Database, session: str, run: str, captures: int) -> None:
    """Leave the session to whichever process wants it next, unless more than `captures` have been stored for it."""
    database.execute(
        "UPDATE sessions SET run = NULL WHERE id = ? AND run = ? AND captures <= ?", (session, run, captures)
    )


def in_use(database: Database) -> set[str]:
    owned = database.execute("SELECT id, run FROM sessions WHERE run IS NOT NULL").fetchall()
    return {session for session, run in owned if is_alive(database.path, run)}


def dead_runs(database: Database) -> list[str]:
    """Return the runs that have ended, but left a file behind or still own sessions."""
    owners = database.column("SELECT DISTINCT run FROM sessions WHERE run IS NOT NULL")
    return sorted(run for run in {*owners, *runs_with_files(database.path)} if not is_alive(database.path, run))


def take_for_delivery(database: Database, session: str, run: str) -> bool:
    """Let `run` deliver what the session is owed. Return False if another run is recording or delivering it."""
    row = database.execute("SELECT run, delivering FROM sessions WHERE id = ?", (session,)).fetchone()
    if row is None:
        return False
    owner, delivering = row
    if owner not in (None, run) or (delivering != run and is_alive(database.path, delivering)):
        return False
    database.execute("UPDATE sessions SET delivering = ? WHERE id = ?", (run, session))
    return True


def end_delivery(database: Database, session: str, run: str) -> None:
    database.execute("UPDATE sessions SET delivering = NULL WHERE id = ? AND delivering = ?", (session, run))
