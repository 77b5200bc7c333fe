"""The page as one HTML document, whose policy lets nothing run but its own script."""

import base64
import functools
import hashlib
from pathlib import Path

from relay.model.facts import Node, SpanRow
from relay.model.trace import Trace
from relay.query import outline
from relay.query.explanation import explanation_of
from relay.query.reader import Reader
from relay.store.sessions import StoredSession
from relay.util.jsonio import Json, dumps
from relay.viewer.packing import packed_requests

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
        "header": outline.header(reader, session).as_json(),
        "nodes": nodes_view(found),
        "window": [window.start, window.stop],
        "spans": summary.spans,
        "events": summary.indexed,  # the latest revision
    }


def standalone_page(reader: Reader, trace: Trace) -> bytes:
    session = reader.indexed(trace.id)
    views = {"session": session_view(reader, session), "explain": explanation_of(reader, session)}
    return page(views | packed_requests(trace))
