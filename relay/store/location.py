"""The store as a file: where it is, whether this version may open it, and moving a corrupt one away."""

import contextlib
import os
import sqlite3
import time
from pathlib import Path

from relay.store import schema
from relay.store.platform import check_sqlite
from relay.util.errors import RelayError
from relay.util.files import data_folder, locked_folder


def store_path() -> Path:
    return data_folder() / "relay.db"


def is_corruption(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def refuse_unusable(path: Path) -> None:
    """Looks without opening the database for writing, which could change it."""
    check_sqlite()
    with contextlib.suppress(OSError, sqlite3.Error):
        mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
        with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True, timeout=0.1)) as probe:
            check_version(path, schema.version_of(probe))


def check_version(path: Path, version: int) -> None:
    if version > schema.VERSION:
        raise RelayError(
            f"{path} was written by a newer version of relay (store format {version}; this version reads up to "
            f"{schema.VERSION}). It was left untouched. Upgrade relay, or move the file away to start afresh."
        )


def set_aside(path: Path, inode: int | None) -> Path | None:
    """Renames a corrupt store, unless another process has already done so."""
    with locked_folder(path.parent):
        if not path.exists() or inode not in (None, path.stat().st_ino):
            return None
        aside = path.with_name(f"{path.name}.corrupt-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
        for suffix in ("-wal", "-shm", ""):
            with contextlib.suppress(FileNotFoundError):
                os.rename(f"{path}{suffix}", f"{aside}{suffix}")
        return aside
