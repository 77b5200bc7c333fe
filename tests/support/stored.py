"""What relay has left on the disk."""

import sqlite3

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
