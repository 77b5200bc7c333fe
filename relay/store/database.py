"""An open store."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from relay.store import schema
from relay.store.blobs import Packer
from relay.store.location import check_version, network_disk_of
from relay.util.files import make_folder


class Database:
    """Owns one connection. Opening it makes the store, or brings it to the current format."""

    def __init__(self, path: Path, patience: float = 10.0, *, migrates: bool = True, on_a_copy: bool = False) -> None:
        """`patience` is how many seconds to wait for another process's lock.

        With `on_a_copy`, a store that cannot be written is migrated and derived in a temporary file.
        """
        make_folder(path.parent)
        with contextlib.suppress(FileExistsError):  # SQLite gives its side files the mode of this one
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        self.path = path
        self.inode = path.stat().st_ino
        connection = sqlite3.connect(path, timeout=patience, isolation_level=None, check_same_thread=False)
        self._use(_temporary_copy(connection) if on_a_copy else connection, migrates)

    @classmethod
    def temporary(cls) -> "Database":
        """Make an empty store that has no name on the disk, so that not even a killed process leaves it behind."""
        database = cls.__new__(cls)
        database.path, database.inode = Path(os.devnull), 0
        database._use(_unnamed(), migrates=True)
        return database

    def _use(self, connection: sqlite3.Connection, migrates: bool) -> None:
        self.connection = connection
        self.execute = self.connection.execute
        self.packer = Packer(self.connection)
        try:
            self._prepare(migrates)
        except BaseException:
            self.close()
            raise

    def _prepare(self, migrates: bool) -> None:
        version = schema.version_of(self.connection)
        check_version(self.path, version)
        self.execute("PRAGMA synchronous = NORMAL")
        self.execute("PRAGMA journal_size_limit = 4194304")
        if migrates and version < schema.VERSION:
            if not version:
                self.execute("PRAGMA page_size = 2048")  # each hash that is indexed rewrites a page of its own
                self.execute("PRAGMA auto_vacuum = INCREMENTAL")  # so that space comes back without a second copy
            if not network_disk_of(self.path):  # WAL needs memory that all its users share
                self.execute("PRAGMA journal_mode = WAL")
            with self.transaction():
                schema.migrate(self.connection)

    def close(self) -> None:
        self.connection.close()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        self.execute("BEGIN IMMEDIATE")
        try:
            yield
            self.execute("COMMIT")
        except BaseException:
            self.packer.forget()
            self.connection.rollback()
            raise

    @contextlib.contextmanager
    def savepoint(self) -> Iterator[None]:
        """A part of a transaction that may fail alone."""
        self.execute("SAVEPOINT part")
        try:
            yield
        except Exception:
            self.packer.forget()
            if self.connection.in_transaction:  # a full disk has already undone it all
                self.execute("ROLLBACK TO part")
            raise
        self.execute("RELEASE part")

    def forbid_writes(self) -> None:
        self.execute("PRAGMA query_only = ON")

    def value(self, query: str, *parameters: object) -> Any:
        """The first column of the first row, or None if there is no row."""
        row = self.execute(query, parameters).fetchone()
        return row[0] if row else None

    def column(self, query: str, *parameters: object) -> list[Any]:
        return [row[0] for row in self.execute(query, parameters)]

    def number_of(self, session: str) -> int | None:
        number: int | None = self.value("SELECT number FROM sessions WHERE id = ?", session)
        return number


def _unnamed() -> sqlite3.Connection:
    """SQLite keeps what outgrows its cache in a file that it unlinks before it writes there."""
    return sqlite3.connect("", isolation_level=None, check_same_thread=False)


def _temporary_copy(original: sqlite3.Connection) -> sqlite3.Connection:
    copy = _unnamed()
    with contextlib.closing(original):
        original.backup(copy)
    return copy
