"""Says where Hermes keeps its databases of sessions, and for how long."""

import contextlib
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path

from relay.spec.places import LogFile, LogPlaces, Retention
from relay.util.jsonio import count, obj

DATABASE = "state.db"
_USUAL_DAYS = 90  # in releases after 0.19, which deletes nothing unless it is told to
_SESSIONS = """SELECT id, started_at FROM sessions
    WHERE parent_session_id IS NULL AND id IN (SELECT session_id FROM messages)"""


def named_home(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("HERMES_HOME") or Path.home() / ".hermes").absolute()


def root_of(home: Path) -> Path:
    """Return the default profile's home, which holds the others."""
    native = Path.home() / ".hermes"
    if home.resolve().is_relative_to(native.resolve()):
        return native
    return home.parent.parent if home.parent.name == "profiles" else home


class HermesPlaces(LogPlaces):
    suffixes = (DATABASE, f"{DATABASE}-wal")  # While Hermes runs, only the second changes.

    def homes(self, environment: Mapping[str, str]) -> list[Path]:
        return [root_of(named_home(environment))]

    def trees(self, home: Path) -> list[Path]:
        with contextlib.suppress(OSError):
            return [home, *(home / "profiles").iterdir()]
        return [home]

    def log_of(self, file: LogFile) -> Path:
        return Path(file.folder, DATABASE)

    def sessions_in(self, file: LogFile) -> Iterator[tuple[str, int]]:
        from relay.hooks.common.sqlite import is_database, snapshot

        if file.name == DATABASE and is_database(file.path):
            with contextlib.suppress(sqlite3.Error), snapshot(file.path) as connection:
                for row in connection.execute(_SESSIONS):
                    yield str(row["id"]), (count(row["started_at"]) or 0) * 1_000_000

    def retention(self, home: Path) -> Retention | None:
        from relay.hooks.common.settings import read_settings
        from relay.hooks.hermes import yaml_edit

        settings = obj(read_settings(home / "config.yaml", yaml_edit.load).get("sessions"))
        if settings.get("auto_prune") is False:
            return None
        return Retention(count(settings.get("retention_days")) or _USUAL_DAYS, "sessions.retention_days")
