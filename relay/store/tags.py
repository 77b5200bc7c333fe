"""The user's tags on sessions."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from relay.store.database import Database
from relay.util.errors import RelayError
from relay.util.jsonio import clean

_TAG = re.compile(r"[^\s,]+( [^\s,]+)*")
_LONGEST = 64


def normalized(text: str) -> str:
    """Return a tag as it is stored: in lower case, and with no spaces around it."""
    return unicodedata.normalize("NFC", clean(text)).strip().lower()


def _checked(text: str) -> str:
    tag = normalized(text)
    if not (_TAG.fullmatch(tag) and tag.isprintable() and len(tag) <= _LONGEST):
        raise RelayError(f"{text[:80]!r} is no tag. Give 1 to {_LONGEST} printable characters, with no comma.")
    return tag


def change(database: Database, session: str, given: Iterable[str], *, removes: bool) -> None:
    adding = "INSERT OR IGNORE INTO tags SELECT number, ? FROM sessions WHERE id = ?"
    removing = "DELETE FROM tags WHERE tag = ? AND session = (SELECT number FROM sessions WHERE id = ?)"
    rows = [(_checked(text), session) for text in given]
    with database.transaction():
        database.connection.executemany(removing if removes else adding, rows)


def by_session(database: Database) -> defaultdict[int, list[str]]:
    found = defaultdict(list)
    for session, tag in database.execute("SELECT session, tag FROM tags ORDER BY session, tag"):
        found[session].append(tag)
    return found
