"""Files that only their owner can read, written whole or not at all."""

import contextlib
import hashlib
import itertools
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from relay.util.locks import is_held, locked_file

_OPEN_FILES = "/proc/self/fd"


def data_folder() -> Path:
    if chosen := os.environ.get("NEMO_RELAY_DATA_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_data_path("relay")


def make_folder(folder: Path, *, ignored_by_git: bool = False) -> None:
    """Make a private folder and its parents. Those that already exist keep their mode and get no .gitignore."""
    if folder.is_dir():
        return
    make_folder(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)
    if ignored_by_git:
        write_atomically(folder / ".gitignore", [b"*\n"])


def write_atomically(path: Path, parts: Iterable[bytes], *, keep_mode: bool = False) -> None:
    """Write a file whole or not at all. With `keep_mode` a symlink is followed, and the mode and owner stay."""
    if keep_mode:
        path = path.resolve()
    temporary = path.with_name(f".{os.urandom(6).hex()}.tmp")
    try:
        with _named_when_whole(temporary) as file:
            if keep_mode and path.exists():
                before = path.stat()
                os.fchmod(file.fileno(), stat.S_IMODE(before.st_mode))
                with contextlib.suppress(PermissionError):
                    os.fchown(file.fileno(), before.st_uid, before.st_gid)
            file.writelines(parts)
            if keep_mode:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def _named_when_whole(path: Path) -> Iterator[BinaryIO]:
    """On Linux a new file has no name until it is written, so a killed process leaves no part of it behind."""
    unnamed = None
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OPEN_FILES):
        with contextlib.suppress(OSError):  # not every file system can
            unnamed = os.open(path.parent, os.O_WRONLY | os.O_TMPFILE, 0o600)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600) if unnamed is None else unnamed, "wb") as file:
        yield file
        if unnamed is not None:
            file.flush()
            os.link(f"{_OPEN_FILES}/{unnamed}", path, src_dir_fd=unnamed)  # only with a descriptor is the link followed


@contextlib.contextmanager
def temporary_folder(prefix: str) -> Iterator[Path]:
    """Make a folder for what needs a name. One that a killed process left is removed when the next is made."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        with claimed_folder(folder, prefix):
            yield folder


@contextlib.contextmanager
def claimed_folder(folder: Path, prefix: str, lock_name: str = "owner.lock") -> Iterator[None]:
    """Mark a new folder as in use, by a lock. Remove those beside it with this prefix whose process was killed."""
    import shutil

    for left in folder.parent.glob(f"{prefix}*"):
        with contextlib.suppress(OSError):
            is_ours = left.lstat().st_uid == os.getuid() and (left / lock_name).exists()
            if is_ours and not is_held(left / lock_name):
                shutil.rmtree(left, ignore_errors=True)
    with locked_file(folder / "new.lock"):
        (folder / "new.lock").rename(folder / lock_name)  # so no other process sees it unlocked
        yield


def read_or_empty(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def keep_aside(path: Path) -> Path:
    """Rename a file that is about to be replaced after the time that it was written, and return its new path."""
    names = (path.with_suffix(f".{second}{path.suffix}") for second in itertools.count(int(path.stat().st_mtime)))
    return path.rename(next(name for name in names if not name.exists()))


def safe_name(identifier: str) -> str:
    """Return a file name that cannot steer a path, and differs for different identifiers."""
    name = re.sub(r"[^A-Za-z0-9_.-]|^[.-]|(?<=\.)\.", "_", identifier)[:120]
    return name if name == identifier else f"{name}-{hashlib.sha256(identifier.encode()).hexdigest()[:10]}"


def decode_text(data: bytes) -> str:
    """Decode a file in the encoding that it shows, or raise ValueError with the line at fault."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"line {line} is not valid {error.encoding.upper()}; save the file as UTF-8") from None


def encode_like(original: bytes, text: str) -> bytes:
    """Encode the text in the encoding that `original` was saved in."""
    return text.encode(json.detect_encoding(original))


def write_fault(folder: Path) -> str:
    """Return why nothing can be written in the folder, or in the one that it would be made in. It may be empty."""
    import tempfile

    existing = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(b"x" * 4096)
    except OSError as error:
        return f"cannot write in {existing}: {error.strerror}"
    return ""
