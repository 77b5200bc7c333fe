"""Each span's content, and the index of its words."""

import re
from collections.abc import Collection, Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

from relay.store.blobs import Unpacker
from relay.store.database import Database
from relay.util.jsonio import Json
from relay.util.text import readable

# Raise this when `passages_of` or `_indexable` changes. The index is then made anew from the contents.
SEARCH_VERSION = 1
_SPANS = 1 << 32  # A content's key is its session's number times this, plus its span.

# Scripts that put no spaces between words: Thai, Lao, Myanmar, Khmer, kana, Han and Hangul.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U0003134f]"
)
# The index's tokenizer splits words only at ASCII, so that it cannot disagree with a search about the rest.
_OTHER_SEPARATORS = re.compile(r"[^\x00-\x7f\w]")


class Passage(NamedTuple):
    session: str
    span_id: str
    step: str
    at: int
    kind: str
    text: str


def key_of(session: str, span: str) -> str:
    """Return a content's key, as SQL."""
    return f"{session} * {_SPANS} + {span}"


def passages_of(content: Json) -> list[tuple[str, str]]:
    """Return each text of a span that search looks through, with its kind."""
    passages = [
        ("injected" if content.get("injected") else "prompt", content.get("prompt", "")),
        ("reasoning", content.get("reasoning", "")),
        ("answer", content.get("text", "")),
        ("answer", "" if content.get("has_calls") else content.get("answer", "")),
        ("error", content.get("error", "") if content["kind"] == "call" else ""),
        ("summary", content.get("summary", "")),
    ]
    if content["kind"] == "tool":
        arguments = map(readable, content.get("arguments", {}).values())
        passages.append(("tool call", " ".join([content["name"], *arguments])))
        passages.append(("tool result", readable(content.get("result", ""))))
    return [(kind, text) for kind, text in passages if text]


def _indexable(text: str) -> str:
    """Make each character of an unspaced script a word, so that any run of them can be found."""
    folded = text.casefold()
    return folded if folded.isascii() else _UNSPACED.sub(r" \g<0> ", _OTHER_SEPARATORS.sub(" ", folded))


def _words_of(content: Json) -> str:
    return _indexable("\n".join(text for _, text in passages_of(content)))


def save(database: Database, session: int, contents: dict[int, Json], version: int, stored_spans: int) -> None:
    """Store spans' contents. Their words are indexed only if the rest of the session's are, by this `version`."""
    unpacker, documents, old_words, new_words = database.packer.unpacker(session), [], [], []
    for span, content in sorted(contents.items()):
        key = session * _SPANS + span
        old = database.value("SELECT document FROM contents WHERE key = ?", key) if span < stored_spans else None
        before = unpacker.document(old) if old else {}  # It is read first, so that what it holds is not stored again.
        if (document := database.packer.document(session, content)) == old:
            continue
        documents.append((key, document))
        if version == SEARCH_VERSION and (words := _words_of(content)) != (known := _words_of(before) if old else ""):
            old_words.append((key, known))
            new_words.append((key, words))
    database.connection.executemany("INSERT OR REPLACE INTO contents VALUES (?, ?)", documents)
    _forget(database, old_words)
    _remember(database, new_words)


def _remember(database: Database, words: Iterable[tuple[int, str]]) -> None:
    database.connection.executemany("INSERT INTO words (rowid, text) VALUES (?, ?)", filter(itemgetter(1), words))


def _forget(database: Database, words: Iterable[tuple[int, str]]) -> None:
    """Tell the index which words to forget, since it keeps no text."""
    statement = "INSERT INTO words (words, rowid, text) VALUES ('delete', ?, ?)"
    database.connection.executemany(statement, filter(itemgetter(1), words))


def _documents_of(database: Database, session: int) -> list[tuple[int, bytes]]:
    query = "SELECT key, document FROM contents WHERE key >= ? AND key < ?"
    return database.execute(query, (session * _SPANS, (session + 1) * _SPANS)).fetchall()


def _is_indexed(database: Database, session: int) -> bool:
    version = database.value("SELECT search_version FROM summaries WHERE session = ?", session)
    if version and version != SEARCH_VERSION:
        drop_if_outdated(database)
    return bool(version == SEARCH_VERSION)


def drop_if_outdated(database: Database) -> None:
    """Drop an index that another version has added to, since only that version can take its words out again."""
    if database.value("SELECT 1 FROM summaries WHERE search_version NOT IN (0, ?)", SEARCH_VERSION):
        drop(database)


def index(database: Database, session: int) -> None:
    """Index the stored contents of a session that the index lacks."""
    if not _is_indexed(database, session):
        unpacker = Unpacker(database.connection)
        for key, document in _documents_of(database, session):
            _remember(database, [(key, _words_of(unpacker.document(document)))])
        database.execute("UPDATE summaries SET search_version = ? WHERE session = ?", (SEARCH_VERSION, session))


def clear(database: Database, session: int, kept_spans: Collection[int]) -> None:
    is_indexed, unpacker = _is_indexed(database, session), Unpacker(database.connection)
    for key, document in _documents_of(database, session):
        if key % _SPANS not in kept_spans:
            _forget(database, [(key, _words_of(unpacker.document(document)))] if is_indexed else [])
            database.execute("DELETE FROM contents WHERE key = ?", (key,))


def drop(database: Database) -> None:
    """Empty the index. The next search makes it anew."""
    database.execute("INSERT INTO words (words) VALUES ('delete-all')")
    database.execute("UPDATE summaries SET search_version = 0")


def merge(database: Database) -> None:
    """Merge the index's parts. Only then are the words of deleted spans really gone."""
    database.execute("INSERT INTO words (words) VALUES ('optimize')")


def candidates(database: Database, terms: list[str]) -> Iterator[Passage]:
    """Yield the passages that may hold every term, the newest first. Nothing in a term is query syntax."""
    words = dict.fromkeys(re.findall(r"[^\W_]+", _indexable(" ".join(terms))))
    match = " ".join(f'"{word}"*' for word in words)
    starts = [re.compile(rf"(?<![^\W_]){word}") for word in words]
    # Punctuation and emoji are not indexed, so a search for those alone reads everything.
    keys = "SELECT rowid AS key FROM words WHERE words MATCH ?" if match else "SELECT key FROM contents WHERE ? = ''"
    query = f"""SELECT key, sessions.id, spans.id, step, started FROM ({keys})
        CROSS JOIN spans ON session = key / {_SPANS} AND span = key % {_SPANS} JOIN sessions ON number = session
        ORDER BY started DESC, key DESC"""
    unpacker = Unpacker(database.connection)
    for key, session, span_id, step, at in database.execute(query, (match,)):
        content = unpacker.document(database.value("SELECT document FROM contents WHERE key = ?", key))
        for kind, text in reversed(passages_of(content)):
            indexable = _indexable(text)
            if all(start.search(indexable) for start in starts):  # The index knows only a span's words as a whole.
                yield Passage(session, span_id, step, at, kind, text)
