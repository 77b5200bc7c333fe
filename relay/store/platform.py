"""What the store needs of the machine."""

import contextlib
import functools
import re
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

from relay.util.errors import RelayError

_OLDEST_SQLITE = (3, 24)  # for ON CONFLICT
_LEAST_ROOM = 1 << 18
_NETWORK_DISKS = ("nfs", "cifs", "smb", "afp", "afs", "9p", "ceph", "lustre", "gpfs", "webdav", "fuse.sshfs")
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
    """Its kind, such as nfs4; empty for a local disk."""
    holders = [(folder, kind) for folder, kind in _mounts() if path.resolve().is_relative_to(folder)]
    _, kind = max(reversed(holders), key=lambda mount: len(mount[0]), default=("", ""))
    return kind if kind.startswith(_NETWORK_DISKS) else ""


def advice_for(path: Path) -> str:
    """To add to a failure, if the disk may be its cause."""
    with contextlib.suppress(OSError):
        if shutil.disk_usage(path.parent).free < _LEAST_ROOM:
            return " Its disk is full; free a megabyte there."
    kind = network_disk_of(path)
    return f" It is on a network disk ({kind}); set NEMO_RELAY_DATA_DIR to a local folder." if kind else ""


def _mounts() -> list[tuple[str, str]]:
    """Each folder with its kind of disk, in the order of mounting."""
    with contextlib.suppress(OSError):
        if sys.platform == "linux":
            rows = map(str.split, Path("/proc/self/mounts").read_text(errors="replace").splitlines())
            return [(row[1].replace("\\040", " "), row[2]) for row in rows]
        listed = subprocess.run(["/sbin/mount"], capture_output=True, text=True, check=False).stdout
        return re.findall(r" on (.+) \((\w+)", listed)
    return []
