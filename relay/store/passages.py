"""The texts that search looks through, and their index."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from relay.model.spans import Compaction, ModelCall, Scope, Subagent, Task, ToolCall, Turn
from relay.model.trace import Event
from relay.store.blobs import Unpacker
from relay.store.database import Database
from relay.util.jsonio import clean
from relay.util.text import readable

# Scripts that put no spaces between words: Thai, Lao, Myanmar, Khmer, kana, Han and Hangul.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U0003134f]"
)


class Passage(NamedTuple):
    scope: Scope
    kind: str
    text: str


class StoredPassage(NamedTuple):
    session: str
    agent: str
    scope: str
    step: str
    kind: str
    at: int
    text: str


def indexable(text: str) -> str:
    """Each character of an unspaced script becomes a word, so that any run of them can be found."""
    folded = text.casefold()
    return folded if folded.isascii() else _UNSPACED.sub(r" \g<0> ", clean(folded))


def step_name(scope: Scope) -> str:
    """As `relay show` labels it."""
    call = scope.asked_by if isinstance(scope, ToolCall) else scope
    turn, subagent = scope.nearest(Turn), scope.nearest(Subagent)
    parts = (
        turn and turn.name,
        subagent and f"subagent {subagent.agent_id}",
        scope.side and f"side call ({scope.side})",
        isinstance(call, ModelCall) and f"call {call.number}",
        isinstance(scope, ToolCall | Compaction) and scope.name,
    )
    return ", ".join(part for part in parts if isinstance(part, str) and part)


def _passages(event: Event) -> Iterator[Passage]:
    scope = event.scope
    if isinstance(scope, Task) and not event.is_end and scope.prompt:
        yield Passage(scope, "injected" if scope.prompt.injected else "prompt", scope.prompt.text)
    if not event.is_end:
        return
    if isinstance(scope, Task) and not any(isinstance(child, ModelCall) for child in scope.children):
        yield Passage(scope, "answer", scope.answer)
    elif isinstance(scope, ModelCall):
        yield Passage(scope, "prompt", scope.typed_within_its_task)
        yield Passage(scope, "reasoning", scope.reply.message.reasoning)
        yield Passage(scope, "answer", scope.reply.message.text)
        yield Passage(scope, "error", scope.error)
    elif isinstance(scope, ToolCall):
        yield Passage(scope, "tool call", " ".join([scope.name, *map(readable, scope.request.arguments.values())]))
        yield Passage(scope, "tool result", readable(scope.result.text) if scope.result else "")
    elif isinstance(scope, Compaction):
        yield Passage(scope, "summary", scope.summary)


def add(database: Database, session: int, event: Event) -> None:
    for scope, kind, text in _passages(event):
        if text.strip():
            row = session, scope.id, step_name(scope), kind, scope.started, database.packer.blob(session, text)
            passage = database.execute("INSERT INTO passages VALUES (NULL, ?, ?, ?, ?, ?, ?)", row).lastrowid
            database.execute("INSERT INTO words (rowid, text) VALUES (?, ?)", (passage, indexable(text)))


def clear(database: Database, session: int) -> None:
    unpacker = Unpacker(database.connection)
    for passage, blob in database.execute("SELECT id, blob FROM passages WHERE session = ?", (session,)).fetchall():
        # The index keeps no text, so it must be told which words to forget.
        words = indexable(unpacker.blob(blob))
        database.execute("INSERT INTO words (words, rowid, text) VALUES ('delete', ?, ?)", (passage, words))
    database.execute("DELETE FROM passages WHERE session = ?", (session,))


def clear_all(database: Database) -> None:
    database.execute("INSERT INTO words (words) VALUES ('delete-all')")
    database.execute("DELETE FROM passages")


def merge_index(database: Database) -> None:
    """Only then are the words of deleted passages really gone."""
    database.execute("INSERT INTO words (words) VALUES ('optimize')")


def candidates(database: Database, terms: list[str]) -> Iterator[StoredPassage]:
    """Those that may hold every term, the latest indexed first. Nothing in a term is query syntax."""
    # Each word is quoted. In ASCII, letters and digits are all that the index's tokenizer keeps.
    words = dict.fromkeys(re.findall(r"[^\W_]+", indexable(" ".join(terms))))
    query = " ".join(f'"{word}"*' for word in words)
    joined = "JOIN sessions ON number = passages.session"
    if query:
        source = (
            f"words JOIN passages ON passages.id = words.rowid {joined} WHERE words MATCH ? ORDER BY words.rowid DESC"
        )
    else:  # only punctuation or emoji, which are not indexed
        source = f"passages {joined} WHERE ? = '' ORDER BY passages.id DESC"
    unpacker = Unpacker(database.connection)
    for *about, blob in database.execute(
        f"SELECT sessions.id, agent, scope, step, kind, at, blob FROM {source}", (query,)
    ):
        yield StoredPassage._make((*about, unpacker.blob(blob)))
