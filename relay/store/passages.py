"""The texts that search looks through, and their index."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from relay.model.spans import Compaction, ModelCall, Span, Subagent, Task, ToolCall, Turn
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
    span: Span
    kind: str
    text: str


class StoredPassage(NamedTuple):
    session: str
    agent: str
    span: str
    step: str
    kind: str
    at: int
    text: str


def indexable(text: str) -> str:
    """Each character of an unspaced script becomes a word, so that any run of them can be found."""
    folded = text.casefold()
    return folded if folded.isascii() else _UNSPACED.sub(r" \g<0> ", clean(folded))


def step_name(span: Span) -> str:
    """As `relay show` labels it."""
    call = span.asked_by if isinstance(span, ToolCall) else span
    turn, subagent = span.nearest(Turn), span.nearest(Subagent)
    parts = (
        turn and turn.name,
        subagent and f"subagent {subagent.agent_id}",
        span.side and f"side call ({span.side})",
        isinstance(call, ModelCall) and f"call {call.number}",
        isinstance(span, ToolCall | Compaction) and span.name,
    )
    return ", ".join(part for part in parts if isinstance(part, str) and part)


def _passages(event: Event) -> Iterator[Passage]:
    span = event.span
    if isinstance(span, Task) and not event.is_end and span.prompt:
        yield Passage(span, "injected" if span.prompt.injected else "prompt", span.prompt.text)
    if not event.is_end:
        return
    if isinstance(span, Task) and not any(isinstance(child, ModelCall) for child in span.children):
        yield Passage(span, "answer", span.answer)
    elif isinstance(span, ModelCall):
        yield Passage(span, "prompt", span.typed_within_its_task)
        yield Passage(span, "reasoning", span.reply.message.reasoning)
        yield Passage(span, "answer", span.reply.message.text)
        yield Passage(span, "error", span.error)
    elif isinstance(span, ToolCall):
        yield Passage(span, "tool call", " ".join([span.name, *map(readable, span.request.arguments.values())]))
        yield Passage(span, "tool result", readable(span.result.text) if span.result else "")
    elif isinstance(span, Compaction):
        yield Passage(span, "summary", span.summary)


def add(database: Database, session: int, event: Event) -> None:
    for span, kind, text in _passages(event):
        if text.strip():
            row = session, span.id, step_name(span), kind, span.started, database.packer.blob(session, text)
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
