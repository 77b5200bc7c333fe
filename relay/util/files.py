"""Files that only their owner can read, written whole or not at all."""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

_OPEN_FILES = "/proc/self/fd"
_OWNER = "owner.lock"


def data_folder() -> Path:
    if chosen := os.environ.get("NEMO_RELAY_DATA_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_data_path("relay")


def make_folder(folder: Path, *, ignored_by_git: bool = False) -> None:
    """Folders that already exist keep their mode and get no .gitignore."""
    if folder.is_dir():
        return
    make_folder(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)
    if ignored_by_git:
        write_atomically(folder / ".gitignore", [b"*\n"])


def write_atomically(path: Path, parts: Iterable[bytes], *, keep_mode: bool = False) -> None:
    """With `keep_mode` the file is the user's: a symlink is followed, and its mode and owner stay."""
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
    import shutil
    import tempfile

    for left in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        with contextlib.suppress(OSError):
            is_ours = left.lstat().st_uid == os.getuid() and (left / _OWNER).exists()
            if is_ours and not is_held(left / _OWNER):
                shutil.rmtree(left)
    with tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        with locked_file(folder / "new.lock", lambda: None):
            (folder / "new.lock").rename(folder / _OWNER)  # so no other process sees it unlocked
            yield folder


def keep_aside(path: Path) -> Path:
    """Renames a file that is about to be replaced, by the time that it was written."""
    names = (path.with_suffix(f".{second}{path.suffix}") for second in itertools.count(int(path.stat().st_mtime)))
    return path.rename(next(name for name in names if not name.exists()))


@contextlib.contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Excludes other relay processes, and leaves no lock file behind."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked_file(path: Path, before_waiting: Callable[[], None]) -> Iterator[None]:
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            before_waiting()
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def is_held(path: Path) -> bool:
    """Whether a live process has a lock on the file. Unlike a pid, a lock cannot outlive its owner."""
    try:
        with locked_folder(path.parent):
            return is_held_in_locked_folder(path)
    except OSError:
        return False


def is_held_in_locked_folder(path: Path) -> bool:
    """The probe takes the file's lock for a moment, so without the folder's lock two probes would see each other."""
    try:
        with path.open("r+b" if os.access(path, os.W_OK) else "rb") as file:  # NFS locks only what may be written
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False


def safe_name(identifier: str) -> str:
    """A file name that cannot steer a path, and differs for different identifiers."""
    name = re.sub(r"[^A-Za-z0-9_.-]|^[.-]|(?<=\.)\.", "_", identifier)[:120]
    return name if name == identifier else f"{name}-{hashlib.sha256(identifier.encode()).hexdigest()[:10]}"


def decode_text(data: bytes) -> str:
    """Raises ValueError with the line at fault."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"line {line} is not valid {error.encoding.upper()}; save the file as UTF-8") from None


def encode_like(original: bytes, text: str) -> bytes:
    """In the encoding that `original` was saved in."""
    return text.encode(json.detect_encoding(original))


def write_fault(folder: Path) -> str:
    """Why nothing can be written in the folder, or in the one that it would be made in."""
    import tempfile

    existing = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(b"x" * 4096)
    except OSError as error:
        return f"cannot write in {existing}: {error.strerror}"
    return ""
