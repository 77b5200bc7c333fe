"""What relay has left on the disk."""

import sqlite3

from relay.model.facts import SpanRow
from relay.store import fact_tables, spans
from relay.util.compression import zstd


def everything_kept(world, backend=None):
    """Every byte of every file, with the store's compressed values opened."""
    store = sqlite3.connect(world.store)
    packed = store.execute("SELECT data FROM blobs UNION ALL SELECT document FROM captures").fetchall()
    store.close()
    files = [path.read_bytes() for folder in (world.data, world.out) for path in folder.rglob("*") if path.is_file()]
    logs = [path.read_bytes() for path in world.root.glob("*.log")]
    return b"\n".join(
        [*(zstd.decompress(row[0]) for row in packed), *files, *logs, *(backend.traces if backend else [])]
    ).decode(errors="replace")


def all_rows(database):
    """Every fact, but for the revisions, which say when a row was written."""
    tables = [name for name in (*fact_tables.ROW_TABLES, "summaries") if name != "spans"]
    found = {name: database.execute(f"SELECT * FROM {name}").fetchall() for name in tables}
    found["spans"] = database.execute(f"SELECT session, {', '.join(SpanRow._fields)} FROM spans").fetchall()
    numbers = database.column("SELECT number FROM sessions")
    found["contents"] = [each.content for number in numbers for each in spans.in_order(database, number)]
    database.execute("CREATE VIRTUAL TABLE IF NOT EXISTS temp.terms USING fts5vocab(main, words, instance)")
    return found | {"words": database.execute("SELECT term, doc FROM terms").fetchall()}
