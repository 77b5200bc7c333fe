"""Builds the page as one HTML document, whose policy lets nothing run but its own script."""

import base64
import functools
import hashlib
import re
from difflib import SequenceMatcher
from itertools import accumulate, groupby
from pathlib import Path

from relay.model.facts import Node, SpanRow
from relay.model.parts import common_length
from relay.model.spans import ModelCall
from relay.model.trace import Trace
from relay.query import outline
from relay.query.explanation import explanation_of
from relay.query.reader import Reader
from relay.query.requests import Comparisons, ShownPart
from relay.spec.output import Export
from relay.store.sessions import StoredSession
from relay.util.jsonio import Json, dumps
from relay.util.structs import asdict, to_json

_SHORTEST_WORTH_IT = 1000
_PHRASE = re.compile(r".{1,200}?(?:[\n.,;]|$)|.{1,200}", re.DOTALL)


def _packed_requests(trace: Trace) -> Json:
    """Return a session's requests for one file: places as runs, and a text like an earlier one as its differences."""
    comparisons, requests = Comparisons(), []
    latest: dict[str, ModelCall] = {}  # that succeeded, in each conversation
    for call in trace.calls:
        before = latest.get(call.conversation)
        if not call.error:
            latest[call.conversation] = call
        number, request = (before.number, before.request) if before else (None, None)
        comparison = comparisons.compare(number, request, call.request)
        stretches = [(change, _runs(places)) for change, places in comparison.stretches]
        requests.append(asdict(comparison) | {"stretches": stretches})
    return {"requests": requests, "parts": _with_differences(comparisons.parts)}


def _runs(places: list[int]) -> list[tuple[int, int]]:
    """Return each run of consecutive places as its first place and its length."""
    runs = (list(run) for _, run in groupby(enumerate(places), lambda pair: pair[1] - pair[0]))
    return [(run[0][1], len(run)) for run in runs]


def _with_differences(parts: list[ShownPart]) -> list[Json]:
    bases: dict[tuple[str, str], list[int]] = {}  # the latest whole texts of each kind and name
    packed = []
    for place, part in enumerate(parts):
        packed.append(to_json(part))
        if len(part.text) < _SHORTEST_WORTH_IT or part.kind == "tool result":
            continue
        earlier = bases.setdefault((part.kind, part.name), [])
        for base in earlier[:-5:-1]:
            if pieces := _pieces(parts[base].text, part.text):
                packed[-1] = {"kind": part.kind, "name": part.name, "base": base, "pieces": pieces}
                break
        else:
            earlier.append(place)
    return packed


def _pieces(base: str, text: str) -> list[str | tuple[int, int]] | None:
    """Return the text as new strings and ranges of the base, or None unless most of it is in the base."""
    start = common_length(base, text)
    end = common_length(base[start:][::-1], text[start:][::-1])
    old, new = (_PHRASE.findall(each[start : len(each) - end]) for each in (base, text))
    offsets = list(accumulate(map(len, old), initial=start))
    pieces: list[str | tuple[int, int]] = [(0, start)]
    for change, i, j, k, m in SequenceMatcher(None, old, new).get_opcodes():
        pieces.append((offsets[i], offsets[j]) if change == "equal" else "".join(new[k:m]))
    pieces.append((len(base) - end, len(base)))
    size = sum(len(piece) if isinstance(piece, str) else 12 for piece in pieces)
    return pieces if size < len(text) / 2 else None


_STATIC = Path(__file__).with_name("static")
_LIBRARIES = ("vendor/marked", "vendor/highlight", "vendor/diff")
_BASICS = ("dom", "figures", "rich", "differences", "plot", "clock", "source", "session", "steps")
_VIEWS = ("conversation", "timeline", "chart", "request", "explain", "compare", "overview")
_SCRIPTS = (*_LIBRARIES, *_BASICS, *_VIEWS, "header", "filters", "sidebar", "keys", "app")


@functools.cache
def _assets() -> tuple[bytes, bytes]:
    script = b";\n".join((_STATIC / f"{name}.js").read_bytes() for name in _SCRIPTS)
    notices = b"/*\n%s*/\n" % (_STATIC / "vendor/LICENSES.txt").read_bytes().replace(b"\r", b"")
    return (_STATIC / "style.css").read_bytes(), b'"use strict";\n' + notices + script


def policy(*, may_connect: bool) -> str:
    style, script = (f"'sha256-{base64.b64encode(hashlib.sha256(each).digest()).decode()}'" for each in _assets())
    rules = f"default-src 'none'; style-src {style}; script-src {script}; img-src data:; base-uri 'none'"
    rules += "; form-action 'none'; require-trusted-types-for 'script'"
    return f"{rules}; connect-src 'self'" if may_connect else rules


def page(embedded: Json | None = None) -> bytes:
    style, script = _assets()
    # With no "<" in the data, no recorded text can close its element.
    data = dumps(embedded).replace(b"<", b"\\u003c")
    head, tail = (
        (_STATIC / "index.html")
        .read_bytes()
        .replace(b"POLICY", policy(may_connect=not embedded).encode())
        .split(b"</body>")
    )
    scripts = b'<script type="application/json" id="embedded">%s</script>\n<script>%s</script>\n' % (data, script)
    return head.replace(b"<style></style>", b"<style>%s</style>" % style) + scripts + b"</body>" + tail


def nodes_view(found: list[tuple[SpanRow, Node]]) -> list[Json]:
    return [node.as_json() | {"index": row.span} for row, node in found]


def session_view(reader: Reader, session: StoredSession, window: range | None = None, after: int = 0) -> Json:
    """Return the header, with the spans in a window or else all that have changed since the revision `after`."""
    summary = session.summary
    if window is None:
        window, found = range(summary.spans), outline.rows_and_nodes(reader, session, after=after)
    else:
        found = outline.with_ancestors(reader, session, window)
    return {
        "header": outline.header(reader, session),
        "nodes": nodes_view(found),
        "window": [window.start, window.stop],
        "spans": summary.spans,
        "events": summary.indexed,  # the latest revision
    }


def render(export: Export) -> list[bytes]:
    """Return one session's page, as a file that needs no server."""
    reader: Reader = export.reader
    session = reader.indexed(export.trace.id)
    views = {"session": session_view(reader, session), "explain": explanation_of(reader, session)}
    return [page(views | _packed_requests(export.trace))]
