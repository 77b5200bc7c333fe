"""Builds the entries of one conversation from the rows of any agent's log.

A reader says what each row means. The rules that hold for every agent are here: a call comes before the results of its
tools, a side conversation gives only its calls, and copied rows give nothing.
"""

from relay.hooks.common.logfiles import Rows
from relay.model.entries import Call, Entry
from relay.model.shared import Shared
from relay.util.jsonio import Json
from relay.util.structs import Struct

# No model takes so many messages, so a history that never compacts has lost some that its log does not tell of.
LONGEST_HISTORY = 4000
CUT_HISTORY = "the log's history is too long to be what was sent, so its start is left out"


def recurring(item: Json) -> Shared:
    """Mark a message that later requests will hold too, so that it is masked once."""
    return Shared(item, b"")


class History(Struct):
    """The messages since the last compaction. They stand for a request, where a log has none."""

    messages: list[Json] = []
    is_cut: bool = False

    def add(self, *messages: Json) -> None:
        self.messages += messages
        if len(self.messages) > LONGEST_HISTORY:
            self.cut()

    def cut(self) -> None:
        self.messages, self.is_cut = self.messages[-LONGEST_HISTORY // 2 :], True


class ConversationRows(Rows):
    """Collects a conversation's entries. Its `read` and `pause` add some, and then return `take()`."""

    def __init__(self, subagent: str = "", side: str = "") -> None:
        self.subagent = subagent
        self.side = side  # the purpose of a conversation that the agent holds for itself
        self.own_since = 1  # earlier entries were copied from another session, or have no time
        self._after_call: list[Entry] = []
        self._ready: list[Entry] = []

    def add(self, entry: Entry) -> None:
        if entry.at < self.own_since:
            return
        if not self.side:
            entry.subagent = entry.subagent or self.subagent
            self._ready.append(entry)
        elif isinstance(entry, Call):
            entry.side = self.side
            self._ready.append(entry)

    def add_after_call(self, entry: Entry) -> None:
        """Hold an entry until the open call's reply is whole. A quick tool may end before that is logged."""
        if self.open_call and self.open_call.first_output_at is not None:
            self._after_call.append(entry)
        else:
            self.add(entry)

    def finish_call(self) -> None:
        """Add the open call, if there is one, and the entries that waited for it."""
        if self.open_call:
            entries, self.open_call, self._after_call = [self.open_call, *self._after_call], None, []
            for entry in entries:
                self.add(entry)

    def take(self) -> list[Entry]:
        """Return the entries that were added since the last time."""
        ready, self._ready = self._ready, []
        return ready
