"""The store as a file: where it is, what disk it is on, and whether this relay can open it."""

import contextlib
import errno
import functools
import os
import re
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

from relay.store import schema
from relay.store.liveness import older_runs
from relay.util.errors import RelayError
from relay.util.files import data_folder

_OLDEST_SQLITE = (3, 24)  # for ON CONFLICT
_LEAST_ROOM = 1 << 18
_NETWORK_DISKS = ("nfs", "cifs", "smb", "afp", "afs", "9p", "ceph", "lustre", "gpfs", "webdav", "fuse.sshfs")
# SQLite and Python give these errors no code for corruption.
_SIGNS_OF_DAMAGE = ("unsupported file format", "invalid fts5 file format", "vtable constructor", "Could not decode")
_ANOTHER_PYTHON = "Install relay under another Python, such as one from uv or python.org."


@functools.cache
def check_sqlite() -> None:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise RelayError(f"this Python has SQLite {sqlite3.sqlite_version}, and relay needs 3.24. {_ANOTHER_PYTHON}")
    with contextlib.closing(sqlite3.connect(":memory:")) as probe:
        try:
            probe.execute("CREATE VIRTUAL TABLE probe USING fts5 (text)")
        except sqlite3.OperationalError:
            raise RelayError(f"this Python's SQLite lacks FTS5, which relay needs. {_ANOTHER_PYTHON}") from None


def network_disk_of(path: Path) -> str:
    """Return the kind of network disk that holds the path, such as nfs4, or "" for a local disk."""
    holders = [(folder, kind) for folder, kind in _mounts() if path.resolve().is_relative_to(folder)]
    _, kind = max(reversed(holders), key=lambda mount: len(mount[0]), default=("", ""))
    return kind if kind.startswith(_NETWORK_DISKS) else ""


def advice_for(path: Path) -> str:
    """Return a sentence to add to an error if the disk may be its cause, or else ""."""
    with contextlib.suppress(OSError):
        if shutil.disk_usage(path.parent).free < _LEAST_ROOM:
            return " Its disk is full; free a megabyte there."
    kind = network_disk_of(path)
    return f" It is on a network disk ({kind}); set NEMO_RELAY_DATA_DIR to a local folder." if kind else ""


def _mounts() -> list[tuple[str, str]]:
    """Return each mount point with its kind of file system, in the order of mounting."""
    with contextlib.suppress(OSError):
        if sys.platform == "linux":
            rows = map(str.split, Path("/proc/self/mounts").read_text(errors="replace").splitlines())
            return [(row[1].replace("\\040", " "), row[2]) for row in rows]
        listed = subprocess.run(["/sbin/mount"], capture_output=True, text=True, check=False).stdout
        return re.findall(r" on (.+) \((\w+)", listed)
    return []


def store_path() -> Path:
    return data_folder() / "relay.db"


def import_lock(path: Path) -> Path:
    """Return the file that is locked while logs or bundles are imported into this store."""
    return path.with_name("import.lock")


def damaged_copies(path: Path) -> list[Path]:
    """Return the damaged stores that were set aside from this one, with their side files."""
    return sorted(path.parent.glob(f"{path.name}.corrupt-*"))


def side_file(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def size_on_disk(path: Path) -> int:
    return sum(each.stat().st_size for each in (path, side_file(path, "-wal")) if each.exists())


def has_room_for_copies(path: Path, copies: int) -> bool:
    return not path.is_file() or shutil.disk_usage(path.parent).free > copies * size_on_disk(path)


def is_writable(path: Path) -> bool:
    """Return whether this process may write the store and its folder, or make them. A full disk counts as writable."""
    if path.exists() and not os.access(path, os.W_OK):
        return False
    probe = next(filter(Path.exists, path.parents)) / f".relay-probe-{os.getpid()}"
    try:
        probe.touch()  # a sandbox may refuse what the permissions allow
        probe.unlink()
    except OSError as error:
        return error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS)
    return True


def inode_of(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


def repair_marker(path: Path) -> Path:
    """Return the file that exists while the store is being repaired."""
    return side_file(path, ".repairing")


class CorruptionError(sqlite3.DatabaseError):
    """The store needs repair, though SQLite itself raised no error."""

    sqlite_errorcode = sqlite3.SQLITE_CORRUPT


class ReplacedError(CorruptionError):
    """The file that is open is no longer the store, so the work must start again on the new one."""


def is_corruption(error: BaseException) -> bool:
    if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return True
    return isinstance(error, sqlite3.OperationalError) and str(error).startswith(_SIGNS_OF_DAMAGE)


def refuse_during_repair(path: Path) -> None:
    if repair_marker(path).exists():
        raise CorruptionError("it is being repaired")


def refuse_unusable(path: Path) -> None:
    """Raise RelayError if SQLite is too old or the store too new. The store is only read, so it stays untouched."""
    check_sqlite()
    with contextlib.suppress(OSError, sqlite3.Error):
        mode = "mode=ro" if side_file(path, "-wal").exists() else "immutable=1"
        with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True, timeout=0.1)) as probe:
            check_version(path, schema.version_of(probe))


def check_version(path: Path, version: int) -> None:
    """Raise RelayError if a store of this format is too new, or cannot be migrated yet."""
    if version > schema.VERSION:
        raise RelayError(
            f"{path} was written by a newer version of relay (store format {version}; this version reads up to "
            f"{schema.VERSION}). It was left untouched. Upgrade relay, or move the file away to start afresh."
        )
    if 0 < version < schema.VERSION and (older := older_runs(path, schema.VERSION)):
        raise RelayError(
            f"{path} must be upgraded for this version, but an older relay is still using it ({'; '.join(older)}). "
            "Let that one finish or stop it, then try again. Until then it goes on recording."
        )
