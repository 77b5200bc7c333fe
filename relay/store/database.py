"""An open store: one that can be written, one that can only be read, or a temporary one."""

import contextlib
import os
import sqlite3
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from relay.store import location, schema
from relay.store.blobs import Packer
from relay.util.errors import RelayError
from relay.util.files import make_folder


class Database:
    """Owns one connection. Opening it makes the store, or brings it to the current format."""

    execute: Callable[..., sqlite3.Cursor]
    is_read_only = False
    is_temporary = False

    def __init__(self, path: Path, patience: float = 10.0, *, migrates: bool = True) -> None:
        """`patience` is how many seconds to wait for another process's lock."""
        make_folder(path.parent)
        if not path.exists():
            location.refuse_during_repair(path)
        with contextlib.suppress(FileExistsError):  # SQLite gives its side files the mode of this one
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        self.path = path
        self.inode = path.stat().st_ino
        self._use(sqlite3.connect(path, timeout=patience, isolation_level=None, check_same_thread=False), migrates)

    @classmethod
    def temporary(
        cls, path: Path = Path(os.devnull), original: sqlite3.Connection | None = None, *, migrates: bool = True
    ) -> "Database":
        """Make a store that has no name on the disk, so that not even a killed process leaves it behind.

        It starts empty, or as a copy of `original`, and stands in for the store at `path`.
        """
        database = cls.__new__(cls)
        database.path, database.inode, database.is_temporary = path, 0, True
        connection = _connect_unnamed()
        if original:
            original.backup(connection)
        database._use(connection, migrates)
        return database

    def _use(self, connection: sqlite3.Connection, migrates: bool) -> None:
        self.connection = connection
        self.execute = self.connection.execute
        self.packer = Packer(self.connection)
        try:
            location.check_version(self.path, schema.version_of(connection))
            self.execute("PRAGMA synchronous = NORMAL")
            self.execute("PRAGMA journal_size_limit = 4194304")
            if migrates:
                self.migrate()
        except BaseException:
            self.close()
            raise

    def migrate(self, up_to: int | None = None) -> None:
        """Bring the store to the current format, or to the one given."""
        version = schema.version_of(self.connection)
        if version < (up_to or schema.VERSION):
            if not version:
                self.execute("PRAGMA page_size = 2048")  # each hash that is indexed rewrites a page of its own
                self.execute("PRAGMA auto_vacuum = INCREMENTAL")  # so that space comes back without a second copy
            if not location.network_disk_of(self.path):  # WAL needs memory that all its users share
                self.execute("PRAGMA journal_mode = WAL")
            # What is dropped is zeroed too, unless the disk lacks room for that. Nothing can be pruned before this.
            self.execute(f"PRAGMA secure_delete = {'ON' if location.has_room_for_copies(self.path, 1) else 'FAST'}")
            with self.transaction():
                schema.migrate(self.connection, up_to)
                location.check_version(self.path, version)  # an older relay may have started in the meantime
            self.execute("PRAGMA secure_delete = FAST")

    def check_current(self) -> None:
        """Raise CorruptionError if a repair is replacing this file, or has done so. A write to it would be lost."""
        if not self.is_temporary:
            location.refuse_during_repair(self.path)
            if location.inode_of(self.path) != self.inode:
                raise location.ReplacedError("it was replaced")

    def close(self) -> None:
        self.connection.close()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Run a transaction, or go on with the one that is under way."""
        if self.connection.in_transaction:
            yield
            return
        self.execute("BEGIN IMMEDIATE")
        try:
            location.check_version(self.path, schema.version_of(self.connection))  # a later relay may have migrated it
            self.check_current()
            yield
            self.execute("COMMIT")
        except BaseException:
            self.packer.forget()
            self.connection.rollback()
            raise

    @contextlib.contextmanager
    def savepoint(self) -> Iterator[None]:
        """Run a part of a transaction that may fail without undoing the rest."""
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
        """Return the first column of the first row, or None if there is no row."""
        row = self.execute(query, parameters).fetchone()
        return row[0] if row else None

    def column(self, query: str, *parameters: object) -> list[Any]:
        return [row[0] for row in self.execute(query, parameters)]

    def number_of(self, session: str) -> int | None:
        number: int | None = self.value("SELECT number FROM sessions WHERE id = ?", session)
        return number


class _ReadOnlyDatabase(Database):
    """A store whose file or folder this process may not write, as in an agent's sandbox.

    SQLite reads a store that is in use through its -wal and -shm files, and cannot make those here. Without them
    nobody has the store open, so it is read with no locks. A writer may still come later. Each statement therefore
    reconnects if the files have changed, and a row that was read during a change is refused.
    """

    is_read_only = True

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._connect()
        except sqlite3.OperationalError:  # the last writer may have left just now, and taken its side files along
            self._connect()

    def _connect(self) -> None:
        self._seen = self._state_of_files()
        self.inode, has_log, has_index, _ = self._seen
        self._has_locks = (has_log and has_index) or bool(location.network_disk_of(self.path))
        options = "mode=ro" if self._has_locks else "mode=ro&vfs=unix-none" if has_log else "immutable=1"
        address = f"{self.path.absolute().as_uri()}?{options}"
        connection = sqlite3.connect(address, timeout=10, uri=True, isolation_level=None, check_same_thread=False)
        if not self._has_locks:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # SQLite then keeps the log's index in memory
            connection.row_factory = partial(self._unless_changed, self._seen[-1])
        connection.execute("PRAGMA temp_store = MEMORY")  # there may be no folder to sort in
        self._use(connection, migrates=False)
        self.execute = self._execute

    def _execute(self, *statement: Any) -> sqlite3.Cursor:
        if not self._has_locks and self._state_of_files() != self._seen:
            self._connect()
        return self.connection.execute(*statement)

    def _state_of_files(self) -> tuple[int, bool, bool, int]:
        status = self.path.stat()
        has_log, has_index = (location.side_file(self.path, suffix).exists() for suffix in ("-wal", "-shm"))
        return status.st_ino, has_log, has_index, status.st_mtime_ns

    def _unless_changed(self, modified_at: int, _: sqlite3.Cursor, row: tuple[Any, ...]) -> tuple[Any, ...]:
        if os.stat(self.path).st_mtime_ns != modified_at:
            raise RelayError("another relay wrote to the store while it was being read. Try again.")
        return row


def open_for_reading(path: Path) -> Database:
    """Open the store even if it cannot be written. One of an older format is then migrated in a temporary copy."""
    if location.is_writable(path):
        return Database(path)
    if not path.exists():
        return Database.temporary(path)
    database = _ReadOnlyDatabase(path)
    if schema.version_of(database.connection) == schema.VERSION and not database.value("SELECT 1 FROM outdated"):
        return database
    with contextlib.closing(database):
        return Database.temporary(path, database.connection)


@contextlib.contextmanager
def unchanged(path: Path) -> Iterator[Database]:
    """Open the store without making or migrating it. A temporary one stands in where that would be needed."""
    with contextlib.ExitStack() as stack:
        found = stack.enter_context(contextlib.closing(Database(path, 3, migrates=False))) if path.exists() else None
        if found and schema.version_of(found.connection) == schema.VERSION:
            yield found
        else:
            yield stack.enter_context(contextlib.closing(Database.temporary(path, found.connection if found else None)))


def _connect_unnamed() -> sqlite3.Connection:
    """SQLite keeps what outgrows its cache in a file that it unlinks at once. With no folder for one, use memory."""
    import tempfile

    name = ""
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        name = ":memory:"
    connection = sqlite3.connect(name, isolation_level=None, check_same_thread=False)
    connection.execute(f"PRAGMA temp_store = {'MEMORY' if name else 'DEFAULT'}")
    return connection
