"""Defines how an agent's own logs are found and read."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from relay.model.entries import Entry, Total
from relay.model.raw import RawEntry
from relay.util.jsonio import Json
from relay.util.structs import Struct, field


class Skipped(Struct):
    """Counts what could not be read."""

    torn_lines: int = 0  # at a file's end
    damaged_rows: int = 0
    unknown_rows: Counter[str] = field(default_factory=Counter)  # by their kind
    files: dict[Path, str] = {}  # each with the cause
    empty: set[Path] = set()  # files that are sound, even if no session is found in them


class Log(ABC):
    """All that an agent keeps of one session, its subagents included."""

    session: str
    files: list[Path]
    aliases: Sequence[str] = ()  # later ids of the same session
    project = ""  # these five as far as it has been read
    version = ""
    remote = ""
    branch = ""
    name = ""
    has_kept_back = False  # an entry, when it was last read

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

    def credentials(self, log: Log, environment: Mapping[str, str]) -> Iterable[str]:
        """Return the credentials in the agent's own settings, which a live run would have masked."""
        return ()

    def named_by(self, payload: Json) -> tuple[str, list[Path]]:
        """Return the session of a hook, and the files of its log that the hook names."""
        return "", []

    def follow(self, session: str, environment: Mapping[str, str], since: int, skipped: Skipped) -> GrowingLog | None:
        """Return a log with no file yet. A file that has not changed `since` need not be read."""
        return None
