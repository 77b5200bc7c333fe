"""Defines where an agent keeps its logs, and for how long. Every report asks, so nothing here may load a reader."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple


class LogFile(NamedTuple):
    folder: str
    name: str
    changed_at: int

    @property
    def path(self) -> Path:
        return Path(self.folder, self.name)


class Retention(NamedTuple):
    days: int  # after which the agent may delete an unchanged log
    setting: str  # the agent's own name for that


class LogPlaces(ABC):
    suffixes: tuple[str, ...]  # of the files whose change is news
    # One for each level of folders to enter under a tree. It is added to each folder's name, to skip all but that part.
    levels: tuple[str, ...] = ()

    @abstractmethod
    def homes(self, environment: Mapping[str, str]) -> list[Path]:
        """Return the agent's own folders, whether or not they exist yet."""

    @abstractmethod
    def trees(self, home: Path) -> list[Path]:
        """Return the folders in which its logs are."""

    def log_of(self, file: LogFile) -> Path:
        """Return the file to read when this one has changed."""
        return file.path

    def session_named(self, file: LogFile) -> str:
        """Return the id in a file's name, if it may be a session's."""
        return ""

    def is_session(self, file: LogFile) -> bool:
        """Tell at a glance whether a file that names an id holds a session of its own, in which something was said."""
        return True

    def sessions_in(self, file: LogFile) -> Iterator[tuple[str, int]]:
        """Yield the id and the time of each session in a file that holds many."""
        return iter(())

    def retention(self, home: Path) -> Retention | None:
        """Return how long the agent keeps its logs, or None if it deletes none."""
        return None
