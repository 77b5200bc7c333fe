"""Searches all sessions' texts. The index finds candidates, and each is then checked against its own text."""

from relay.store import sessions
from relay.store.database import Database
from relay.store.search_index import candidates
from relay.util.clock import timestamp
from relay.util.jsonio import clean
from relay.util.structs import Struct

_BEFORE, _AFTER = 50, 110


class Hit(Struct):
    session: str
    agent: str
    step: str
    kind: str
    scope: str
    at: str
    snippet: str
    title: str
    project: str


def search(database: Database, text: str, limit: int) -> list[Hit]:
    """Return the passages that hold every word of `text`, newest first. Nothing in `text` is query syntax."""
    terms = clean(text).casefold().split()
    hits: list[Hit] = []
    for each in candidates(database, terms) if terms else ():
        folded = each.text.casefold()
        if all(term in folded for term in terms):
            snippet = _snippet(each.text, folded, terms)
            if session := sessions.find(database, each.session):
                where = session.id, session.agent, each.step, each.kind, each.span_id
                hits.append(Hit(*where, timestamp(each.at), snippet, session.summary.title, session.project))
        if len(hits) == limit:
            break
    return hits


def _snippet(passage: str, folded: str, terms: list[str]) -> str:
    index = folded.find(" ".join(terms))
    index = folded.find(terms[0]) if index < 0 else index
    index -= len(passage[:index].casefold()) - len(passage[:index])  # folding can lengthen a character
    start, stop = max(0, index - _BEFORE), index + _AFTER
    opening, closing = "…" if start else "", "…" if stop < len(passage) else ""
    return opening + " ".join(passage[start:stop].split()) + closing
