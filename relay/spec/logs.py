"""Defines how an agent's own logs are found and read."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Self

from relay.model.entries import Call, Entry, Total
from relay.model.raw import RawEntry
from relay.util.jsonio import Json, dumps_exact
from relay.util.structs import Struct, field


class Skipped(Struct):
    """Counts what could not be read."""

    torn_lines: int = 0  # at a file's end
    damaged_rows: int = 0
    unknown_rows: Counter[str] = field(default_factory=Counter)  # by their kind
    files: dict[Path, str] = {}  # each with the cause
    empty: set[Path] = set()  # files that are sound, even if no session is found in them

    def add(self, other: "Skipped") -> None:
        self.torn_lines += other.torn_lines
        self.damaged_rows += other.damaged_rows
        self.unknown_rows += other.unknown_rows
        self.files |= other.files


def extent_of(entry: Entry) -> int:
    """Return a number that changes when more of an entry is logged."""
    return len(dumps_exact(entry.reply)) if isinstance(entry, Call) else 0


class Log(ABC):
    """All that an agent keeps of one session, its subagents included."""

    session: str
    files: list[Path]
    skipped: Skipped
    aliases: Sequence[str] = ()  # later ids of the same session
    project = ""  # these five as far as it has been read
    version = ""
    remote = ""
    branch = ""
    name = ""
    # The key that a store of schema 4 has for an entry, by its present key. The original of a copy may be gone from
    # the logs, and then it keeps such keys for good. An import takes each one out as it meets its entry.
    released_keys: dict[str, str] | None = None
    has_kept_back = False  # an entry, when it was last read
    has_halted = False  # at that entry, with others read and not yet given

    @abstractmethod
    def stamp(self) -> str:
        """Return a text that changes when the log does, and costs far less than reading it."""

    @abstractmethod
    def opened_at(self) -> int | None:
        """Return when the session began, or None if nothing was said in it."""

    @abstractmethod
    def active_at(self) -> int: ...

    @abstractmethod
    def entries(self, *, is_over: bool) -> Iterator[Entry]:
        """Yield the entries in order.

        Unless the log `is_over`, a partly written call is kept back, with what it leads to.
        """

    def afresh(self, *, is_counted: bool = True) -> Self:
        """Return a copy that reads from the start. Unless it `is_counted`, it does not note what it skips."""
        fresh = copy(self)
        fresh.skipped = self.skipped if is_counted else Skipped()
        fresh.released_keys = {}
        return fresh

    def folder(self) -> str:
        """Return the folder in which the session began, reading no more than that takes."""
        return self.project

    def size(self) -> int:
        """Return roughly how many bytes it has."""
        return 0

    def provisional(self) -> dict[str, int]:
        """Return the `extent_of` each entry that was read and that later rows may yet change, by its key."""
        return {}

    def bookmarked(self, secrets: Sequence[str]) -> "Log | None":
        """Return the log with its offsets and those of the secrets, ready to be pickled, or None to be read whole."""
        return None

    def secrets(self) -> Iterator[str]:
        """Read the bookmarked secrets again, since later rows may repeat them without their names."""
        return iter(())

    def continuing(self, bookmarked: "Log") -> "Log":
        """Return this log, set to go on from those offsets. It gives its provisional entries again."""
        return self

    def raw_entry(self, agent: str, entry: Entry) -> RawEntry:
        """Return an entry with what the log has said of its session so far."""
        return RawEntry(agent, self.session, entry, self.project, self.version, 0, self.remote, self.branch, self.name)


class GrowingLog(Log):
    """A log that is still being written. Each call of `entries` gives only what is new."""

    @abstractmethod
    def add(self, path: Path) -> bool:
        """Follow one more file. Return False unless it is a regular file within the agent's own folder."""

    def rows(self) -> Iterator[Json]:
        """Yield all that the files hold so far, as the agent wrote it, for the masker to learn from."""
        return iter(())

    def latest_totals(self) -> list[Total]:
        """Return the agent's latest totals, without reading the rest of the log."""
        return []


class Logs(ABC):
    @abstractmethod
    def usual_files(self, environment: Mapping[str, str]) -> Iterator[Path]:
        """Yield the files in which this user's agent keeps its logs."""

    @abstractmethod
    def may_be_log(self, path: Path) -> bool:
        """Tell by its name alone whether a file that was found in a folder may be a log."""

    @abstractmethod
    def find(self, files: Sequence[Path], skipped: Skipped) -> Iterator[Log]:
        """Yield the sessions that these files belong to, each with its other files. Skip other agents' files."""

    def group(self, files: Sequence[Path], skipped: Skipped) -> Iterator[Log]:
        """Do as `find` does, but open no other file to see whose it is. The caller remembers that."""
        return self.find(files, skipped)

    def credentials(self, log: Log, environment: Mapping[str, str]) -> Iterable[str]:
        """Return the credentials in the agent's own settings, which a live run would have masked."""
        return ()

    def named_by(self, payload: Json) -> tuple[str, list[Path]]:
        """Return the session of a hook, and the files of its log that the hook names."""
        return "", []

    def follow(self, session: str, environment: Mapping[str, str], since: int, skipped: Skipped) -> GrowingLog | None:
        """Return a log with no file yet. A file that has not changed `since` need not be read."""
        return None
